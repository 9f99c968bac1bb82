"""Where the user is looking: at which server and which moment, and at what zoom."""

import threading

from spilltop.diagnosis.frame import Frame
from spilltop.diagnosis.frame.phase import WORKING
from spilltop.tui.playback.archive import Snapshot
from spilltop.tui.playback.history import Episode, History
from spilltop.tui.playback.scene import Scene

ZOOMS_S = (1, 2, 5, 10, 30, 60, 120)
REST_BEFORE_SWITCH_S = 5
"""A server keeps the screen through a pause this long, such as that between two requests."""


class Viewer:
    def __init__(self) -> None:
        self.history = History()
        self.lock = threading.RLock()
        """Frames arrive on another thread. Hold this to read the history."""
        self._seat = 0
        self._pinned = False
        self._worked_second: int | None = None
        self._column_s = ZOOMS_S[0]
        self._paused: Snapshot | None = None
        self._second = self._horizon = 0

    def receive(self, frame: Frame) -> None:
        with self.lock:
            snapshot = self.history.add(frame)
            if not self._paused:
                self._follow_work(snapshot)

    def scene(self) -> Scene | None:
        snapshot = self._paused or self.history.latest
        if snapshot is None:
            return None
        servers = dict(zip(snapshot.seats, snapshot.frame.servers, strict=True))
        seat = self._seat if self._seat in servers else next(iter(servers), self._seat)
        paused = self._paused is not None
        return Scene(
            history=self.history,
            frame=snapshot.frame,
            server=servers.get(seat),
            seat=seat,
            second=self._second if paused else snapshot.second,
            end_second=self._horizon if paused else snapshot.second,
            paused=paused,
            column_s=self._column_s,
        )

    def toggle_pause(self) -> None:
        if self._paused:
            self.go_live()
        elif latest := self.history.latest:
            self._go_to(latest.second)

    def go_live(self) -> None:
        self._paused = None

    def follow(self) -> None:
        """Goes live, and lets the busy server take the screen again."""
        self._paused, self._pinned = None, False

    def go_to_oldest(self) -> None:
        if self.history.latest:
            self._go_to(self.history.archive.first_second)

    def scrub(self, columns: int) -> None:
        if scene := self.scene():
            self._go_to(scene.second + columns * self._column_s)

    def zoom(self, steps_out: int) -> None:
        place = ZOOMS_S.index(self._column_s) + steps_out
        self._column_s = ZOOMS_S[min(max(place, 0), len(ZOOMS_S) - 1)]

    def next_episode(self, direction: int) -> Episode | None:
        """The nearest that was raised after the moment shown, or with -1 before it."""
        scene = self.scene()
        if scene is None:
            return None
        episodes = self.history.episodes[::-direction]
        return next((e for e in episodes if (e.raised_second - scene.second) * direction > 0), None)

    def jump_to(self, episode: Episode) -> None:
        self._go_to(episode.raised_second)
        self._seat = self._seat if episode.seat is None else episode.seat

    def choose_server(self, step: int) -> None:
        with self.lock:
            scene, snapshot = self.scene(), self._paused or self.history.latest
            if scene and snapshot and len(snapshot.seats) > 1:
                place = snapshot.seats.index(scene.seat) + step
                self._seat, self._pinned = snapshot.seats[place % len(snapshot.seats)], True

    def _go_to(self, second: int) -> None:
        """Past the newest Frame lies the live screen."""
        with self.lock:
            latest, archive = self.history.latest, self.history.archive
            if latest is None or second > latest.second:
                self._paused = None
                return
            self._second, self._end_second = max(second, archive.first_second), latest.second
            self._paused = latest if second == latest.second else archive.at(self._second)

    def _follow_work(self, snapshot: Snapshot) -> None:
        """A busy server takes the screen from one that has rested, unless the user chose."""
        servers = zip(snapshot.seats, snapshot.frame.servers, strict=True)
        busy = [seat for seat, server in servers if server.phase in WORKING | {"stalled"}]
        worked = self._worked_second
        rested = worked is None or snapshot.second - worked >= REST_BEFORE_SWITCH_S
        if snapshot.seats and self._seat not in snapshot.seats:
            self._seat, self._pinned = (busy or snapshot.seats)[0], False
        elif busy and self._seat not in busy and rested and not self._pinned:
            self._seat = busy[0]
        if self._seat in busy:
            self._worked_second = snapshot.second
