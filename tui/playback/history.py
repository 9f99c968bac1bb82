"""All that the screen remembers of the Frames that it was given."""

from collections.abc import Callable
from dataclasses import dataclass

from spilltop.diagnosis.frame import Frame, ServerFrame
from spilltop.diagnosis.frame.finding import SEVERITY_RANK, Finding
from spilltop.diagnosis.frame.phase import WorkPhase
from spilltop.tui.playback.archive import Archive, Snapshot
from spilltop.tui.playback.series import KEPT_S, NO_VALUE, PHASES, Owner, Series, meter_values

MAX_EPISODES = 200
_FILLED_REQUESTS = 2
GAP_INTERVALS = 3
"""A Frame that comes this many intervals late leaves a gap in the graphs."""

_INHERITANCE: tuple[Callable[[ServerFrame, ServerFrame], bool], ...] = (
    lambda new, old: new.pid is not None and new.pid == old.pid,
    lambda new, old: new.address is not None and new.address == old.address,
    lambda new, old: True,
)


@dataclass(eq=False)
class Episode:
    """One finding, from when it was raised until it cleared."""

    finding: Finding
    """As it last read, at its gravest."""
    relatives: tuple[Finding, ...]
    """The findings that stood beside it then, its cause and symptoms among them."""
    seat: int | None
    raised_second: int
    raised_time: float
    cleared_time: float | None = None


class History:
    def __init__(self) -> None:
        self.latest: Snapshot | None = None
        self._interval_s: float | None = None
        self.archive = Archive()
        self.episodes: list[Episode] = []
        """Newest first."""
        self._standing: dict[tuple[str, int | None], Episode] = {}
        self._series: dict[tuple[Owner, str], Series] = {}
        self._occupants: dict[int, ServerFrame] = {}
        """Who last had each seat, the most recently seen last."""

    def add(self, frame: Frame) -> Snapshot:
        snapshot = Snapshot(frame, self._seat(frame.servers))
        covered = self._seconds_covered(snapshot)
        for owner, values in meter_values(frame, snapshot.seats):
            for name, value in values.items():
                if value is not None:
                    if (owner, name) not in self._series:
                        self._series[owner, name] = Series(covered.start)
                    # A Frame stands for the time since the one before, but was taken just once.
                    seconds = covered[-1:] if name == "sampled" else covered
                    self._series[owner, name].put(seconds, value)
        for seat, server in zip(snapshot.seats, frame.servers, strict=True):
            self._fill_in_speeds(snapshot, ("server", seat), server)
        self.archive.add(snapshot, needed=self._follow_findings(snapshot))
        self.latest = snapshot
        return snapshot

    def has(self, owner: Owner, name: str, since_second: int) -> bool:
        series = self._series.get((owner, name))
        return series is not None and series.last_second >= since_second

    def values(self, owner: Owner, name: str, start: int, stop: int) -> list[float]:
        series = self._series.get((owner, name))
        return series.between(start, stop) if series else [NO_VALUE] * (stop - start)

    def _fill_in_speeds(self, snapshot: Snapshot, owner: Owner, server: ServerFrame) -> None:
        """The speed of a short answer, and on many builds of a prefill, comes only afterwards."""

        def fill(phase: WorkPhase, start_s: float, length_s: float, tokens_per_s: float) -> None:
            if series := self._series.get((owner, phase)):
                # A start is only known roughly, so the ribbon decides about the second before it.
                first = round(start_s)
                if self.values(owner, "phase", first - 1, first) == [PHASES.index(phase)]:
                    first -= 1
                series.fill(range(first, round(start_s + length_s) + 1)[-KEPT_S:], tokens_per_s)

        for request in server.requests[-_FILLED_REQUESTS:]:
            start_s = snapshot.second - (snapshot.frame.time - request.start_time)
            prefill_s = request.first_token_s or 0
            if request.prefill_tokens_per_s and prefill_s:
                fill("prefill", start_s, prefill_s, request.prefill_tokens_per_s)
            if request.finished and (speed := request.decode_tokens_per_s):
                fill("decode", start_s + prefill_s, (request.decoded_tokens or 0) / speed, speed)

    def _seconds_covered(self, snapshot: Snapshot) -> range:
        start = snapshot.second
        if self.latest:
            interval_s = snapshot.frame.elapsed_s - self.latest.frame.elapsed_s
            if self._interval_s is None or interval_s <= GAP_INTERVALS * max(self._interval_s, 1):
                start = min(self.latest.second + 1, start)
            self._interval_s = interval_s
        return range(start, snapshot.second + 1)[-KEPT_S:]

    def _seat(self, servers: tuple[ServerFrame, ...]) -> tuple[int, ...]:
        """A server keeps its seat. A new one takes its address's, or the one last given up."""
        seats: dict[int, int] = {}
        free = dict(reversed(self._occupants.items()))
        for is_heir in _INHERITANCE:
            for place, server in enumerate(servers):
                inherited = (seat for seat, old in free.items() if is_heir(server, old))
                if place not in seats and (seat := next(inherited, None)) is not None:
                    seats[place] = seat
                    del free[seat]
        for place, server in enumerate(servers):
            seat = seats.setdefault(place, len(self._occupants))
            self._occupants.pop(seat, None)
            self._occupants[seat] = server
        return tuple(seats[place] for place in range(len(servers)))

    def _follow_findings(self, snapshot: Snapshot) -> bool:
        """Whether one was raised."""
        frame = snapshot.frame
        seats = {
            server.pid: seat for server, seat in zip(frame.servers, snapshot.seats, strict=True)
        }
        before, self._standing = self._standing, {}
        raised = []
        for finding in frame.findings:
            episode = before.pop((finding.id, finding.pid), None)
            if episode is None:
                seat = seats.get(finding.pid)
                episode = Episode(finding, frame.findings, seat, snapshot.second, frame.time)
                raised.append(episode)
            elif SEVERITY_RANK[finding.severity] >= SEVERITY_RANK[episode.finding.severity]:
                episode.finding, episode.relatives = finding, frame.findings
            self._standing[finding.id, finding.pid] = episode
        for episode in before.values():
            episode.cleared_time = frame.time
        if raised:
            self.episodes = [
                episode
                for place, episode in enumerate(raised + self.episodes)
                if place < MAX_EPISODES or episode.cleared_time is None
            ]
        return bool(raised)
