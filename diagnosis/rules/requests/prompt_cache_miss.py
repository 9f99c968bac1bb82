"""A long prompt is computed again on each turn, where only its new end should be."""

from itertools import pairwise

from spilltop.diagnosis.advice.fix import Fix
from spilltop.diagnosis.frame.request import Request
from spilltop.diagnosis.rules.base import CLEAR, Answer, CannotTell, Firing, Rule
from spilltop.diagnosis.rules.case import Case
from spilltop.diagnosis.rules.workload import serves_embeddings
from spilltop.diagnosis.text import duration

TURNS = 3
HISTORY_TURNS = 6
LONG_TOKENS = 512
# Unrelated prompts miss the cache by right. Turns of one conversation are alike in length.
SHORTEST_RATIO, LONGEST_RATIO = 0.98, 1.5
REDONE_SHARE = 0.3  # of the previous prompt
MATERIAL_S = 1.0


def judge(case: Case) -> Answer:
    if case.server.api is None or serves_embeddings(case):
        return None
    done = [r for r in case.requests if r.finished or r.decoded_tokens]
    if len(done) < TURNS:
        return CannotTell(f"needs {TURNS} requests")
    known = [request for request in done if request.prefilled_tokens is not None]
    if not known:
        sources = "--metrics or a log" if case.dialect.has("--metrics") else "a log"
        return CannotTell(f"this build gives prompt sizes only with {sources}")
    # Chat front ends slip short requests, such as for a title, between the turns.
    longest = max(_length(request) for request in known[-TURNS:])
    long = [r for r in known if _length(r) >= longest / LONGEST_RATIO**TURNS]
    turns = long[-TURNS:]
    pairs = list(pairwise(turns))
    if len(turns) < TURNS or not all(_redoes(*pair) for pair in pairs):
        return CLEAR
    last = turns[-1]
    redone = _redone_tokens(*pairs[-1])
    wasted_s = redone / last.prefill_tokens_per_s if last.prefill_tokens_per_s else None
    # A batch job's prompts, or retrieved passages, grow three times running only by chance.
    history = pairwise(long[-HISTORY_TURNS:])
    is_conversation = all(_length(after) > _length(before) for before, after in history)
    cost = f" ({duration(wasted_s)})" if wasted_s else ""
    return Firing(
        "warning" if is_conversation and (wasted_s or MATERIAL_S) >= MATERIAL_S else "info",
        f"Each turn computes {redone:,} old prompt tokens again{cost}",
        tuple(map(_describe, turns)),
        _fixes(case, last),
    )


def _length(request: Request) -> int:
    return request.prompt_tokens or request.prefilled_tokens or 0


def _redone_tokens(before: Request, after: Request) -> int:
    return (after.prefilled_tokens or 0) - max(_length(after) - _length(before), 0)


def _redoes(before: Request, after: Request) -> bool:
    length = _length(before)
    alike = SHORTEST_RATIO * length <= _length(after) <= LONGEST_RATIO * length
    return alike and _redone_tokens(before, after) >= max(LONG_TOKENS, REDONE_SHARE * length)


def _describe(request: Request) -> str:
    reused = "" if request.cached_tokens is None else f", and reused {request.cached_tokens:,}"
    return f"request {request.task} computed {request.prefilled_tokens:,} prompt tokens{reused}"


def _fixes(case: Case, last: Request) -> tuple[Fix, ...]:
    if "--no-cache-prompt" in case.server.launch.flags:
        return (
            Fix("turns the prompt cache back on", {"--cache-prompt": ""}, ("--no-cache-prompt",)),
        )
    if (last.cached_tokens or 0) >= LONG_TOKENS:
        return (
            Fix(f"the client changes the prompt near token {last.cached_tokens:,}: keep it stable"),
        )
    option = ", and send cache_prompt: true" if case.dialect.has("--cache-prompt") else ""
    stable = Fix(f"keep the prompt's start stable (no time stamp){option}")
    return (stable, *_rewinding(case))


def _rewinding(case: Case) -> list[Fix]:
    """A sliding window or a recurrent state cannot go back to where the prompts part."""
    layers = case.footprint.split.shape.layers if case.footprint.split else ()
    if any(layer.state_bytes for layer in layers):
        return [Fix("use a newer build, which keeps checkpoints of this model's recurrent state")]
    if any(layer.window_tokens for layer in layers) and not case.footprint.settings.swa_full:
        return [Fix("lets a sliding window go back, for a larger KV cache", {"--swa-full": ""})]
    return []


RULE = Rule("prompt-cache-miss", "CACHE MISS", judge, immediate=True)
