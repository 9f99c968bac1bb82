"""The scenes. Each yields its steps as it goes, so that a failure keeps those before it."""

import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from gpu_check import comparisons as compare
from gpu_check.card import CheckError
from gpu_check.comparisons import Comparison
from gpu_check.observation import Observation
from gpu_check.server import Server
from gpu_check.session import LONGEST_ANSWER_TOKENS, SPARE_TOKENS, Session

FILL_S = 25
# A fault that leaves more than this of the speed need not be warned of.
PLAINLY_SLOWER = 0.7


class Step(NamedTuple):
    title: str
    comparisons: list[Comparison]


def healthy(session: Session) -> Iterator[Step]:
    with session.serve(session.plan.dense, session.plan.whole) as server:
        seen = session.decode(server)
        yield Step("Decode", [*_healthy(seen), *compare.memory(seen), *compare.meters(seen)])
        seen = session.prefill(server)
        judged = [compare.no_false_alarm(seen), compare.prefill_speed(seen)]
        yield Step("Prefill", [*judged, *compare.meters(seen)])


def offload(session: Session) -> Iterator[Step]:
    model, flags = session.plan.dense, session.plan.partial
    with session.serve(model, flags) as server:
        seen = session.decode(server, "split decode")
    judged = [compare.warns_of(seen, "partial-offload"), *_decode(seen, ["partial-offload"])]
    yield Step("Half of the layers", [*judged, *compare.memory(seen), *compare.meters(seen)])
    fix = seen.finding("partial-offload")
    if not (fix and fix.fix_flags):
        raise CheckError("spilltop gave no flags to restart with")
    with session.serve(model, flags, fix) as server:
        seen = session.decode(server)
    judged = [*_healthy(seen), *compare.predicted_speed(fix, seen)]
    yield Step(f"Restarted with {' '.join(fix.fix_flags)}", [*judged, *compare.memory(seen)])


def experts(session: Session) -> Iterator[Step]:
    true = ["pcie-bound", "partial-offload", "pcie-link"]  # The last, of a card in a narrow slot.
    with session.serve(session.plan.experts, session.plan.experts_on_cpu) as server:
        seen = session.prefill(server, "streamed prefill")
        judged = [compare.warns_of(seen, "pcie-bound"), compare.no_false_alarm(seen, true)]
        judged += [compare.prefill_speed(seen), *compare.memory(seen), *compare.meters(seen)]
        yield Step("Prefill in small batches", judged)
        yield Step("Decode", _decode(session.decode(server, "split decode"), true))


def rival(session: Session) -> Iterator[Step]:
    with session.serve(session.plan.dense, session.plan.whole) as server:
        alone = session.decode(server)
        yield Step("Alone", _healthy(alone))
        with session.rival():
            seen = session.decode(server, "shared decode")
    judged = [*_slowed_by("gpu-contention", seen, alone), compare.measured_speed(seen)]
    yield Step("Beside another server's prefill", [*judged, *compare.meters(seen)])


def deep(session: Session) -> Iterator[Step]:
    plan = session.plan
    with session.serve(plan.dense, plan.deep("on")) as server:
        yield Step("Shallow", _healthy(session.decode(server)))
        room = plan.deep_context - LONGEST_ANSWER_TOKENS - SPARE_TOKENS
        chat = _fill(session, server, room, FILL_S)
        flash = session.decode(server, after=chat)
    yield Step("Deep", [*_healthy(flash), compare.depth(flash), *compare.memory(flash)])
    with session.serve(plan.dense, plan.deep("off")) as server:
        again = _fill(session, server, len(chat), 3 * FILL_S)
        if len(again) < len(chat):
            raise CheckError("without flash attention, the same depth took too long to reach")
        seen = session.decode(server, after=again)
    judged = [*_slowed_by("deep-context", seen, flash), compare.measured_speed(seen)]
    judged += [compare.expected_speed(seen), *compare.memory(seen)]
    yield Step("Deep, without flash attention", judged)


def _decode(seen: Observation, true: Collection[str] = ()) -> list[Comparison]:
    speeds = compare.measured_speed(seen), compare.expected_speed(seen)
    return [compare.no_false_alarm(seen, true), *speeds]


def _healthy(seen: Observation) -> list[Comparison]:
    return [compare.healthy(seen), *_decode(seen)]


def _slowed_by(finding_id: str, seen: Observation, before: Observation) -> list[Comparison]:
    """Whether there is a fault to find is for the server's own timings to say."""
    warned = compare.warns_of(seen, finding_id)
    share = seen.decode_tokens_per_s / before.decode_tokens_per_s
    if share > PLAINLY_SLOWER:
        warned = compare.not_made(warned, f"decode kept {share:.0%} of its speed")
    return [warned, compare.no_false_alarm(seen, [finding_id])]


def _fill(session: Session, server: Server, tokens: int, seconds: float) -> list[int]:
    """Grows a chat to this length, or as far as the time allows."""
    chat: list[int] = []
    deadline = time.monotonic() + seconds
    session.announce("prefill")
    while len(chat) < tokens and time.monotonic() < deadline:
        chat += server.new_tokens(min(session.plan.prompt_tokens, tokens - len(chat)))
        server.complete(chat, 1)
    return chat


SCENES: dict[str, Callable[[Session], Iterator[Step]]] = {
    scene.__name__: scene for scene in (healthy, offload, experts, rival, deep)
}
