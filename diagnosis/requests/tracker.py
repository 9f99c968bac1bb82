"""Matches each poll and log line to the request that it is about."""

import math
from collections.abc import Collection

from spilltop.diagnosis.activity.rates import rise
from spilltop.diagnosis.frame.request import Request
from spilltop.diagnosis.requests.request import TrackedRequest
from spilltop.probes.readings.api import Poll, Slot, Totals
from spilltop.probes.readings.log import LoggedRequest

KEPT_REQUESTS = 20
START_LAG_S = 0.125  # half a poll period: how long a request has run, on average, when first seen

_NOTHING_YET = Totals(prefilled_tokens=0, prefill_s=0, decoded_tokens=0, decode_s=0)


class RequestTracker:
    def __init__(self, watching_since: float) -> None:
        self._watching_since = watching_since
        self._flights: dict[int, TrackedRequest] = {}
        self._slots: dict[int, Slot] = {}
        self._totals: Totals | None = None

    @property
    def active(self) -> list[TrackedRequest]:
        return [f for f in self._flights.values() if f.slot and not f.finished]

    @property
    def requests(self) -> tuple[Request, ...]:
        return tuple(f.summary for f in list(self._flights.values())[-KEPT_REQUESTS:])

    def read_poll(self, poll: Poll, clock_offset_s: float) -> None:
        """`clock_offset_s` turns the monotonic clock into the time of day."""
        before = {flight.task: flight.decoding for flight in self.active}
        if poll.slots is not None:
            for slot in poll.slots:
                self._read_slot(slot, poll, clock_offset_s)
            self.finish_all_but({slot.task for slot in poll.slots if slot.busy})
            self._slots = {slot.id: slot for slot in poll.slots}
        if poll.totals:
            self._read_totals(poll.totals, before)
        self._forget_old()

    def finish_all_but(self, tasks: Collection[int | None]) -> None:
        for flight in self.active:
            if flight.task not in tasks:
                flight.amend(finished=True)

    def read_log(self, log: LoggedRequest, now: float, clock_offset_s: float) -> None:
        started_by = now - (log.prefill_s or 0) - (log.decode_s or 0)
        self._sight(log.task, started_by, clock_offset_s).read_log(log)
        self._forget_old()

    def _sight(self, task: int, started_by: float, clock_offset_s: float) -> TrackedRequest:
        """Each source notices a request a little late, so the earliest start is the truest."""
        flight = self._flights.setdefault(task, TrackedRequest(task, math.inf, math.inf))
        if started_by < flight.started_at:
            flight.amend(started_at=started_by, start_time=started_by + clock_offset_s)
        return flight

    def _read_slot(self, slot: Slot, poll: Poll, clock_offset_s: float) -> None:
        previous = self._slots.get(slot.id)
        if slot.task is None or slot.task < 0 or (not slot.busy and slot == previous):
            return
        unseen = slot.task not in self._flights
        if unseen and not slot.busy and (previous is None or previous.task == slot.task):
            return  # it ended before we came
        flight = self._sight(slot.task, poll.asked_at - START_LAG_S, clock_offset_s)
        if flight.slot is None:
            flight.queued_s = self._queued_s(slot, previous)
            flight.seen_from_start = slot.busy and flight.started_at > self._watching_since + 1
        flight.observe(slot, previous, poll.answered_at)

    def _queued_s(self, slot: Slot, previous: Slot | None) -> float | None:
        """Proof of a queue that needs no /metrics.

        A request draws its id on arrival, from a counter that every decode step advances too. So an
        id that trails the tokens of the request before it arrived while that one still ran.
        """
        if previous is None or previous.task is None or slot.task is None or previous.speculative:
            return None
        ahead = self._flights.get(previous.task)
        if ahead is None or not previous.busy or not (speed := ahead.summary.decode_tokens_per_s):
            return None
        steps_waited = (previous.decoded_tokens or 0) - max(slot.task - previous.task, 0)
        return round(steps_waited / speed, 1) if steps_waited > 0 else None

    def _read_totals(self, totals: Totals, was_decoding: dict[int, bool]) -> None:
        """Totals step when a prefill or a request ends. If just one did, the step is its own."""
        old = self._totals or (_NOTHING_YET if totals.decoded_tokens == 0 else None)
        self._totals = totals
        if old is None:
            return
        tasks = was_decoding.keys() | {flight.task for flight in self.active}
        flights = [self._flights[task] for task in tasks]
        prefilled = [
            f for f in flights if (f.decoding or f.finished) and not was_decoding.get(f.task)
        ]
        ended = [flight for flight in flights if flight.finished]
        tokens = rise(old.prefilled_tokens, totals.prefilled_tokens)
        seconds = rise(old.prefill_s, totals.prefill_s)
        slot = prefilled[0].slot if len(prefilled) == 1 else None
        if slot and tokens and seconds and slot.prefilled_tokens in (None, tokens):
            prefilled[0].amend(timed_prefill=(tokens, seconds))
        tokens = rise(old.decoded_tokens, totals.decoded_tokens)
        seconds = rise(old.decode_s, totals.decode_s)
        if len(ended) == 1 and tokens and seconds:
            ended[0].amend(timed_decode=(tokens, seconds))

    def _forget_old(self) -> None:
        done = [task for task, f in self._flights.items() if f.finished or f.slot is None]
        for task in done[:-KEPT_REQUESTS]:
            del self._flights[task]
