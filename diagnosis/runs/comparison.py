"""Compares a server's speed before and after a restart."""

import statistics
from collections.abc import Callable, Iterable

from spilltop.diagnosis.frame import ServerFrame
from spilltop.diagnosis.frame.comparison import Changes, Comparison, Measure
from spilltop.diagnosis.frame.memory import Placement
from spilltop.diagnosis.frame.request import Request

# Decode slows with depth, and a first token waits on its prompt, so only like requests compare.
LIKE_RATIO = 1.5
SHALLOW_TOKENS = 512
TIMED_PREFILL_TOKENS = 32  # a shorter prefill measures overhead, not speed

_Figure = Callable[[Request], float | None]


def compare(old: ServerFrame, new: ServerFrame, changed: Changes) -> Comparison:
    def measure(of: Callable[[ServerFrame], float | None]) -> Measure:
        return Measure(of(old), of(new))

    def placed(of: Callable[[Placement], float | None]) -> Measure:
        return measure(lambda frame: of(frame.placement) if frame.placement else None)

    at_like_depth = _at_like_size(old, new, lambda r: r.decode_tokens_per_s, _decode_depth)
    like_depth = at_like_depth.before is not None
    at_any_depth = measure(lambda frame: frame.recent_tokens_per_s.get("decode"))
    return Comparison(
        changed_flags=changed,
        prefill_tokens_per_s=measure(_prefill_speed),
        decode_tokens_per_s=at_like_depth if like_depth else at_any_depth,
        first_token_s=_at_like_size(old, new, lambda r: r.first_token_s, _prompt_size),
        gpu_layers=placed(lambda placement: placement.gpu_layers),
        cpu_weight_bytes=placed(lambda placement: placement.cpu_weight_bytes),
        like_depth=like_depth,
    )


def _prefill_speed(frame: ServerFrame) -> float | None:
    timed = (r for r in frame.requests if (r.prefilled_tokens or 0) >= TIMED_PREFILL_TOKENS)
    typical = _median(request.prefill_tokens_per_s for request in timed)
    if any(request.prefilled_tokens and request.finished for request in frame.requests):
        return typical
    return typical or frame.recent_tokens_per_s.get("prefill")


def _at_like_size(old: ServerFrame, new: ServerFrame, figure: _Figure, size: _Figure) -> Measure:
    """The figure's median in each run, over the requests with a counterpart in the other."""

    def sized(frame: ServerFrame) -> list[tuple[float, float]]:
        pairs = ((size(request), figure(request)) for request in frame.requests)
        return [(length, value) for length, value in pairs if length and value is not None]

    def median(own: list[tuple[float, float]], other: list[tuple[float, float]]) -> float | None:
        return _median(
            value
            for length, value in own
            if any(max(length, like) <= LIKE_RATIO * min(length, like) for like, _ in other)
        )

    before, after = sized(old), sized(new)
    return Measure(median(before, after), median(after, before))


def _decode_depth(request: Request) -> int | None:
    if request.context_used_tokens is None:
        return None
    return max(request.context_used_tokens - (request.decoded_tokens or 0) // 2, SHALLOW_TOKENS)


def _prompt_size(request: Request) -> int:
    """Prompts of unknown size can only be taken as alike, and tiny ones all cost the same."""
    return max(request.prefilled_tokens or 0, TIMED_PREFILL_TOKENS)


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(statistics.median(known), 2) if known else None
