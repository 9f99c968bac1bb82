"""Which phase ran when, more finely than the tick."""

from collections import defaultdict, deque

from spilltop.diagnosis.frame.phase import WORKING, Phase

KEPT_CHANGES = 256


class PhaseTimeline:
    def __init__(self) -> None:
        self._changes: deque[tuple[float, Phase]] = deque(maxlen=KEPT_CHANGES)

    @property
    def since(self) -> float | None:
        """When the latest phase began."""
        return self._changes[-1][0] if self._changes else None

    def mark(self, at: float, phase: Phase) -> None:
        """`phase` has run since `at`, whatever was thought before."""
        while self._changes and self._changes[-1][0] >= at:
            self._changes.pop()
        if not self._changes or self._changes[-1][1] != phase:
            self._changes.append((at, phase))

    def phase_at(self, at: float) -> Phase:
        return next((phase for since, phase in reversed(self._changes) if since <= at), "idle")

    def seconds_by_phase(self, start: float, end: float) -> dict[Phase, float]:
        seconds: dict[Phase, float] = defaultdict(float)
        for since, phase in reversed(self._changes):
            if since < end:
                seconds[phase] += end - max(since, start)
                end = since
            if end <= start:
                break
        return seconds


def worked_s(seconds_by_phase: dict[Phase, float], *, busy: bool) -> float:
    return sum(
        seconds
        for phase, seconds in seconds_by_phase.items()
        if phase in WORKING or (phase == "unknown" and busy)
    )
