"""Requests wait for a slot, or for another request's prefill."""

from dataclasses import replace

from spilltop.diagnosis.advice.fix import Fix
from spilltop.diagnosis.memory.search import fits
from spilltop.diagnosis.rules.base import CLEAR, TOO_LITTLE_WORK, Answer, CannotTell, Firing, Rule
from spilltop.diagnosis.rules.case import Case
from spilltop.diagnosis.text import counted, duration

HELD_S = 3.0  # a stream that stops for this long looks broken
QUEUED_S = 2.0
SMALLEST_BATCH = 128
MOST_NEW_SLOTS = 4  # at a time: a batch job would fill any number


def judge(case: Case) -> Answer:
    if case.server.api is None:
        return None
    work = case.evidence.work
    if not work.enough:
        return TOO_LITTLE_WORK
    held_s = max(moment.decode_held_s for moment in work.moments)
    if held_s >= HELD_S:
        return _behind_prefill(case, held_s)
    queued = work.median(lambda moment: moment.queued_requests)
    if queued is not None and queued >= 1:
        waiting = round(queued)
        return _for_slot(case, waiting, f"{counted(waiting, 'request')} in the server's queue")
    if queued is None and case.requests and (case.requests[-1].queued_s or 0) >= QUEUED_S:
        waited = duration(case.requests[-1].queued_s or 0)
        return _for_slot(case, 1, f"the last request arrived at least {waited} before its turn")
    if queued is not None:
        return CLEAR
    if case.dialect.has("--metrics"):
        return CannotTell("a queue shows live only with --metrics")
    return CannotTell("this server does not report its queue")


def _behind_prefill(case: Case, held_s: float) -> Firing:
    batch = case.footprint.settings.batch
    smaller = max(batch // 4, SMALLEST_BATCH)
    fixes = [Fix("send long prompts to another server")]
    if smaller < batch:
        effect = f"lets decodes through {batch // smaller} times as often"
        fixes.insert(0, Fix(effect, {"--batch-size": smaller}))
    return Firing(
        "warning",
        f"One request's prefill holds another's decode for {duration(held_s)}",
        (f"a decoding slot gets one token per batch, and a batch is {batch:,} prompt tokens",),
        tuple(fixes),
    )


def _for_slot(case: Case, waiting: int, proof: str) -> Firing:
    if not case.traits.has_slots:
        preemptions = case.evidence.work.median(lambda moment: moment.preemptions_per_s)
        if preemptions:
            evidence = (proof, f"{preemptions:.1f} running requests a second are preempted")
            fix = case.dialect.more_cache_room()
            return Firing("warning", "Requests wait for room in the KV cache", evidence, (fix,))
        fix = case.dialect.more_at_once()
        return Firing("warning", "Requests wait for their turn", (proof,), (fix,))
    return Firing(
        "warning",
        f"Requests wait for a slot: the server has {case.footprint.settings.slots}",
        (proof,),
        (*_more_slots(case, min(waiting, MOST_NEW_SLOTS)), Fix("send fewer at once")),
    )


def _more_slots(case: Case, count: int) -> list[Fix]:
    now, split, room = case.footprint.settings, case.footprint.split, case.footprint.room
    slots, tokens = now.slots + count, now.slot_context_tokens
    # Giving -np alone would divide the context.
    shared = Fix("serves them from one pool of context", {"--parallel": slots, "--kv-unified": ""})
    if not tokens:
        return [shared if now.kv_unified else Fix("serves them together", {"--parallel": slots})]
    flags: dict[str, str | int] = {"--parallel": slots, "--ctx-size": tokens * slots}
    apart = Fix("serves them together, if the larger KV cache fits", flags)
    after = replace(now, slots=slots, context_tokens=tokens * slots)
    crowded = split and room and not fits(split.shape, after, room)
    return [shared, apart] if now.kv_unified or crowded else [apart]


RULE = Rule("queueing", "QUEUE", judge, symptom_of=("thrashing", "cpu-fallback"))
