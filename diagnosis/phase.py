"""Says what a server is doing and how fast, from the best source that it offers."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from spilltop.diagnosis.frame import WORKING, CpuUse, Phase, PhaseSource
from spilltop.diagnosis.inference import infer, is_busy
from spilltop.diagnosis.rates import rate
from spilltop.diagnosis.requests import Flight, RequestLedger
from spilltop.diagnosis.timeline import PhaseTimeline
from spilltop.probes.readings.api import Api, Poll, Totals
from spilltop.probes.readings.gpu import Gpu
from spilltop.probes.readings.sample import Sample, Server

# Older builds answer between batches. A poll held for longer than a token takes met a prefill.
HELD_POLL_S = 0.6
HELD_POLL_TOKENS = 3
STALLED_AFTER_S = 3.0
STALLED_CPUS = 0.02
STALE_SPEED_S = 3.0
COUNTER_SPAN_S = 2.0
DECODE_WRITES_PER_S = 1.5  # Ollama's runner writes once a token, and never in prefill

INFERRED_SOURCES: frozenset[PhaseSource] = frozenset({"writes", "symbols", "gpu"})


@dataclass(frozen=True)
class Activity:
    phase: Phase
    source: PhaseSource | None = None
    busy: bool = False
    """Work of an unknown phase is still work."""
    decode_tokens_per_s: float | None = None
    prefill_tokens_per_s: float | None = None
    prefill_progress: float | None = None
    prefill_left_s: float | None = None
    decode_held_s: float = 0.0


class PhaseDetector:
    def __init__(self, now: float) -> None:
        self.ledger = RequestLedger(now)
        self.timeline = PhaseTimeline()
        self.poll: Poll | None = None
        self._totals: deque[tuple[float, Totals]] = deque()
        self._writes: deque[tuple[float, int]] = deque()
        self._stirred_at = now
        self._held_poll: tuple[float, Phase] | None = None

    def update(
        self, sample: Sample, server: Server, cpu: CpuUse, gpus: Sequence[Gpu], interval_s: float
    ) -> Activity:
        now, api = sample.taken_at, server.api or Api("ready")
        clock_offset_s = sample.wall_time - now
        for poll in api.polls:
            self._read_poll(poll, clock_offset_s)
        for logged in server.log.requests if server.log else ():
            self.ledger.read_log(logged, now, clock_offset_s)
        busy = is_busy(server, cpu, gpus)
        if busy is not False or (cpu.cpus_used or 0) >= STALLED_CPUS:
            self._stirred_at = now

        if activity := _lifecycle(server, api, busy):
            self.timeline.mark(now - interval_s, activity.phase)
        elif api.pollable and api.state == "ready":
            activity = self._reported(api, now)
        else:
            activity = self._inferred(server, gpus, busy, now)
            self.timeline.mark(now - interval_s, activity.phase)
        return activity

    def _read_poll(self, poll: Poll, clock_offset_s: float) -> None:
        if self._is_held(poll.answered_at - poll.asked_at):
            judged = self._held_poll and self._held_poll[0] == poll.asked_at
            self.timeline.mark(
                poll.asked_at, self._held_poll[1] if judged and self._held_poll else "prefill"
            )
        self.ledger.read_poll(poll, clock_offset_s)
        self.poll = poll
        if poll.totals:
            if not poll.totals.running:
                self._totals.clear()
            self._totals.append((poll.answered_at, poll.totals))
            while len(self._totals) > 2 and poll.answered_at - self._totals[1][0] >= COUNTER_SPAN_S:
                self._totals.popleft()
        self.timeline.mark(poll.answered_at, self._last_answer(poll.answered_at).phase)

    def _reported(self, api: Api, now: float) -> Activity:
        activity = self._last_answer(now)
        if api.pending_at is not None and self._is_held(now - api.pending_at):
            activity = self._behind_held_poll(activity, api, now)
            self._held_poll = (api.pending_at, activity.phase)
            self.timeline.mark(api.pending_at, activity.phase)
        elif not activity.busy and api.pending_at is None:
            self.timeline.mark(now, "idle")
        still = now - self._stirred_at >= STALLED_AFTER_S and not activity.decode_tokens_per_s
        if activity.busy and still:
            activity = Activity("stalled", activity.source)
            self.timeline.mark(self._stirred_at, "stalled")
        return activity

    def _is_held(self, waited_s: float) -> bool:
        intervals = [flight.token_interval_s or 0 for flight in self.ledger.active]
        return waited_s > max(HELD_POLL_S, HELD_POLL_TOKENS * max(intervals, default=0))

    def _behind_held_poll(self, last: Activity, api: Api, now: float) -> Activity:
        if self.poll and any(slot.prefilled_tokens is not None for slot in self.poll.slots or ()):
            return last  # this build answers during a batch, so the delay says nothing
        decoding = [flight for flight in self.ledger.active if flight.decoding]
        # A new prefill beside the decodes needs one more client; one that follows them does not.
        beside = last.phase == "mixed" or (
            len(decoding) < (api.props.slots or 1) and (api.clients or 0) > len(decoding)
        )
        if decoding and beside:
            held_s = _held_s(decoding, now)
            return replace(last, phase="mixed", decode_tokens_per_s=None, decode_held_s=held_s)
        if last.phase == "prefill":
            return last
        return Activity("prefill", last.source or "slots", busy=True)

    def _last_answer(self, now: float) -> Activity:
        if self.poll is None:
            return Activity("idle", "process")  # polls begin only once the process stirs
        if self.poll.slots is not None:
            return _from_slots(self.ledger.active, now)
        return _from_totals(self._totals)

    def _inferred(
        self, server: Server, gpus: Sequence[Gpu], busy: bool | None, now: float
    ) -> Activity:
        tokens_per_s = self._tokens_written_per_s(server, now)
        if tokens_per_s is not None and tokens_per_s >= DECODE_WRITES_PER_S:
            return Activity("decode", "writes", True, decode_tokens_per_s=tokens_per_s)
        if busy is None:
            return Activity("unknown")
        if not busy:
            return Activity("idle", "process" if server.process else "gpu")
        if tokens_per_s is not None:
            return Activity("prefill", "writes", busy=True)
        phase, source = infer(server, gpus)
        return Activity(phase, source, busy=True)

    def _tokens_written_per_s(self, server: Server, now: float) -> float | None:
        calls = server.process.write_calls if server.process else None
        if calls is None or server.launch.kind != "ollama":
            return None
        writes = self._writes
        if writes and calls - writes[-1][1] < DECODE_WRITES_PER_S * (now - writes[-1][0]):
            writes.clear()
        writes.append((now, calls))
        # The first interval of a run of writes holds some prefill, so it goes as soon as it can.
        while len(writes) > 2 and (len(writes) == 3 or now - writes[1][0] >= COUNTER_SPAN_S):
            writes.popleft()
        return rate(writes[0][1], calls, now - writes[0][0]) or 0.0


def _lifecycle(server: Server, api: Api, busy: bool | None) -> Activity | None:
    if server.process and server.process.stopped:
        return Activity("stalled", "process")
    if api.state == "loading" or (api.state in ("connecting", "sleeping") and busy):
        return Activity("loading", "health")
    if api.state == "connecting":
        return Activity("unknown")
    if api.state in ("sleeping", "empty"):
        return Activity("sleeping", "health")
    return None


def _from_slots(active: Sequence[Flight], now: float) -> Activity:
    decoding = [flight for flight in active if flight.decoding]
    prefilling = [flight for flight in active if not flight.decoding]
    speeds = [
        speed
        for flight in decoding
        if (speed := flight.live_tokens_per_s)
        and now - flight.counts[-1][0] <= max(STALE_SPEED_S, HELD_POLL_TOKENS / speed)
    ]
    decode_speed = round(sum(speeds), 2) if speeds else None
    if not prefilling:
        return Activity("decode" if active else "idle", "slots", bool(active), decode_speed)
    first = prefilling[0]
    progress = first.log.prefill_progress if first.log else None
    left_s = None
    if progress and first.timed_prefill:
        left_s = round(max(first.timed_prefill[1] / progress - (now - first.started_at), 0), 1)
    return Activity(
        "mixed" if decoding else "prefill",
        "slots",
        busy=True,
        decode_tokens_per_s=decode_speed,
        prefill_tokens_per_s=first.summary.prefill_tokens_per_s,
        prefill_progress=progress,
        prefill_left_s=left_s,
        decode_held_s=_held_s(decoding, now),
    )


def _held_s(decoding: Sequence[Flight], now: float) -> float:
    return max((now - flight.counts[-1][0] for flight in decoding if flight.counts), default=0.0)


def _from_totals(history: Sequence[tuple[float, Totals]]) -> Activity:
    if not history or not history[-1][1].running:
        return Activity("idle", "metrics")
    (first_at, first), (last_at, last) = history[0], history[-1]
    previous = history[-2][1] if len(history) > 1 else last
    span_s = last_at - first_at
    if last.steps is not None:  # llama.cpp: a step gives each running request one token
        steps_per_s = rate(first.steps, last.steps, span_s) or 0
        decoding = last.steps - (previous.steps or 0) > 1
        speed, prefill_speed = steps_per_s * (last.running or 1), None
    else:
        decoding = (last.decoded_tokens or 0) > (previous.decoded_tokens or 0)
        speed = rate(first.decoded_tokens, last.decoded_tokens, span_s) or 0
        prefill_speed = rate(first.prefilled_tokens, last.prefilled_tokens, span_s) or None
    if not decoding:
        return Activity("prefill", "metrics", True, prefill_tokens_per_s=prefill_speed)
    mixed = (last.running or 0) > 1 and last.prefilled_tokens != previous.prefilled_tokens
    phase: Phase = "mixed" if mixed else "decode"
    return Activity(phase, "metrics", True, speed, prefill_speed if mixed else None)


def worked_s(seconds_by_phase: dict[Phase, float], *, busy: bool) -> float:
    return sum(
        seconds
        for phase, seconds in seconds_by_phase.items()
        if phase in WORKING or (phase == "unknown" and busy)
    )
