"""One request, as the slot polls, the /metrics totals and the log each show a part of it."""

from collections import deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from spilltop.diagnosis.activity.rates import ratio, rise
from spilltop.diagnosis.frame.request import Request
from spilltop.probes.readings.api import Slot
from spilltop.probes.readings.log import LoggedRequest

# A count can be one token off, so a live speed spans enough tokens to make that 2.5%.
SPEED_SPAN_S = 2.0
SPEED_SPAN_TOKENS = 40
LONGEST_SPEED_SPAN_S = 6.0


@dataclass
class TrackedRequest:
    task: int
    started_at: float
    start_time: float
    seen_from_start: bool = True
    slot: Slot | None = None
    log: LoggedRequest | None = None
    decoding: bool = False
    finished: bool = False
    queued_s: float | None = None
    counts: deque[tuple[float, int]] = field(default_factory=deque)
    """When each recent count of decoded tokens was first seen."""
    first_count: tuple[float, int] | None = None
    first_step: tuple[float, int] | None = None
    prefill_step: tuple[float, float] | None = None
    """Tokens seen to be prefilled and the seconds they took, by the poll's clock."""
    timed_prefill: tuple[float, float] | None = None
    timed_decode: tuple[float, float] | None = None
    """The same two figures, by the server's own clock."""
    _summary: Request | None = None

    def observe(self, slot: Slot, previous: Slot | None, now: float) -> None:
        earlier = self.slot
        if not slot.busy and slot.prefilled_tokens == 0:
            slot = _before_reset(slot, earlier)
        count = slot.decoded_tokens or 0
        if earlier is None:
            # A reused slot shows its last request's count until the first new token.
            left_over = previous is not None and previous.decoded_tokens == count
            self.decoding = count > 0 and (
                slot.prefilled_tokens is not None
                or (slot.has_next_token is not False and not left_over)
            )
        elif count != (earlier.decoded_tokens or 0):
            self.decoding = count > 0
        elif len(self.counts) == 1 and slot.prefilled_tokens is None and slot.busy:
            self.decoding = False  # these builds answer between batches, so a live count moves
        if not slot.busy:
            self.decoding = count > 0
        if not self.decoding or (self.counts and count < self.counts[-1][1]):
            self.counts.clear()
            self.first_count = None
        if self.decoding and slot.busy:
            self._count(count, now)
        if earlier and slot.prefilled_tokens and slot.prefilled_tokens != earlier.prefilled_tokens:
            self._step(slot.prefilled_tokens, now, from_zero=earlier.prefilled_tokens == 0)
        self.slot, self.finished, self._summary = slot, not slot.busy or self._logged_end, None

    def amend(self, **changes: object) -> None:
        vars(self).update(changes, _summary=None)

    def read_log(self, log: LoggedRequest) -> None:
        self.amend(log=log, finished=self.finished or log.finished)
        if log.prefilled_tokens and log.prefill_s:
            self.timed_prefill = (log.prefilled_tokens, log.prefill_s)
        if log.decoded_tokens and log.decode_s:
            self.timed_decode = (log.decoded_tokens, log.decode_s)

    @property
    def _logged_end(self) -> bool:
        return self.log is not None and self.log.finished

    @property
    def live_tokens_per_s(self) -> float | None:
        return _speed(self.counts[0], self.counts[-1]) if self.counts else None

    @property
    def token_interval_s(self) -> float | None:
        """Of the latest tokens."""
        speed = _speed(self.counts[-2], self.counts[-1]) if len(self.counts) > 1 else None
        return 1 / speed if speed else None

    @property
    def summary(self) -> Request:
        self._summary = self._summary or self._summarise()
        return self._summary

    def _step(self, prefilled_tokens: int, now: float, *, from_zero: bool) -> None:
        """A GPU's batch counts as done once it is sent off, so steps time better than the start."""
        if self.first_step:
            at, tokens = self.first_step
            self.prefill_step = (max(prefilled_tokens - tokens, 0), now - at)
            return
        self.first_step = (now, prefilled_tokens)
        if from_zero and self.seen_from_start:
            self.prefill_step = (prefilled_tokens, now - self.started_at)

    def _count(self, count: int, now: float) -> None:
        if not self.counts or count > self.counts[-1][1]:
            self.counts.append((now, count))
        self.first_count = self.first_count or (now, count)
        while len(self.counts) > 2:
            span_s, tokens = now - self.counts[1][0], count - self.counts[1][1]
            if span_s < SPEED_SPAN_S or (
                tokens < SPEED_SPAN_TOKENS and span_s < LONGEST_SPEED_SPAN_S
            ):
                break
            self.counts.popleft()

    def _summarise(self) -> Request:
        slot, log = self.slot or Slot(0), self.log or LoggedRequest(self.task)
        polled_speed = first_token_s = None
        if self.first_count:
            polled_speed = _speed(self.first_count, self.counts[-1])
            at, count = self.first_count
            if self.seen_from_start and (count == 1 or polled_speed):
                first_token_s = max(at - (count - 1) / (polled_speed or 1) - self.started_at, 0)
        prefill = self.timed_prefill or self.prefill_step
        prefill_is_over = self.decoding or self.finished
        if prefill_is_over and self.timed_prefill:
            first_token_s = self.timed_prefill[1]
        elif first_token_s and slot.prefilled_tokens:
            prefill = (slot.prefilled_tokens, first_token_s)
        prefilled = _first(slot.prefilled_tokens, prefill and round(prefill[0]))
        cached = _first(slot.cached_tokens, log.cached_tokens)
        prompt = log.prompt_tokens
        if prompt is None and prefill_is_over and prefilled is not None and cached is not None:
            prompt = prefilled + cached
        polled_tokens = slot.decoded_tokens if self.decoding else None
        decoded = _first(self.timed_decode and round(self.timed_decode[0]), polled_tokens)
        return Request(
            task=self.task,
            start_time=round(self.start_time, 3),
            slot=self.slot.id if self.slot else log.slot,
            finished=self.finished,
            prompt_tokens=prompt,
            cached_tokens=cached,
            prefilled_tokens=prefilled,
            decoded_tokens=decoded,
            context_used_tokens=slot.context_used_tokens or (prompt and prompt + (decoded or 0)),
            queued_s=self.queued_s,
            first_token_s=first_token_s and round(first_token_s, 3),
            prefill_tokens_per_s=ratio(*prefill) if prefill else None,
            decode_tokens_per_s=ratio(*self.timed_decode)
            if self.timed_decode and self.timed_decode[0] > 1
            else polled_speed,
            exact=self.timed_decode is not None,
        )


def _before_reset(released: Slot, earlier: Slot | None) -> Slot:
    """Current builds zero a slot's counts as they release it, all but the context."""
    context = released.context_used_tokens
    if earlier is None or not earlier.decoded_tokens:
        cached = earlier.cached_tokens if earlier else None
        return Slot(
            released.id, task=released.task, cached_tokens=cached, context_used_tokens=context
        )
    since = rise(earlier.context_used_tokens, context) or 0
    decoded = earlier.decoded_tokens + round(since)
    return replace(earlier, busy=False, decoded_tokens=decoded, context_used_tokens=context)


def _speed(first: tuple[float, int], last: tuple[float, int]) -> float | None:
    return ratio(last[1] - first[1], last[0] - first[0]) if last[0] > first[0] else None


def _first(*values: int | None) -> int | None:
    return next((value for value in values if value is not None), None)
