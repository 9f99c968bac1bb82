"""Where the user is looking: at which server, which moment and which view. Keys move it."""

from spilltop.diagnosis.frame import Frame
from spilltop.diagnosis.frame.phase import WORKING
from spilltop.tui.playback.archive import Snapshot
from spilltop.tui.playback.history import Episode, History
from spilltop.tui.scene import Scene

ZOOMS_S = (1, 2, 5, 10, 30, 60, 120)
REST_BEFORE_SWITCH_S = 5
"""A server keeps the screen through a pause this long, such as that between two requests."""

_VIEW_KEYS = {
    "?": "help",
    "f": "findings",
    "h": "hotspots",
    "d": "dmon",
    "r": "requests",
    "s": "sources",
}
_SCRUB_COLUMNS = {"left": -1, "right": 1, "shift+left": -10, "shift+right": 10}
_FAR = 1_000_000


class Viewer:
    def __init__(self) -> None:
        self.history = History()
        self.view: str | None = None
        """None is the overview."""
        self.scroll = 0
        """Rows from the top of the view, or from the end of one that follows its end."""
        self.page_rows = 1
        self.selected: Episode | None = None
        self._seat = 0
        self._pinned = False
        self._worked_second: int | None = None
        self._column_s = ZOOMS_S[0]
        self._paused: Snapshot | None = None
        self._second = self._horizon = 0

    def receive(self, frame: Frame) -> None:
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
            horizon=self._horizon if paused else snapshot.second,
            paused=paused,
            column_s=self._column_s,
        )

    def press(self, key: str) -> None:
        scene = self.scene()
        if scene is None:
            return
        page = self.page_rows
        scrolls = {"up": -1, "down": 1, "pageup": -page, "pagedown": page, " ": page}
        scrolls |= {"home": -_FAR, "end": _FAR}
        if key in _VIEW_KEYS:
            self._open(None if self.view == _VIEW_KEYS[key] else _VIEW_KEYS[key])
        elif key == "enter":
            self._enter()
        elif key == "escape":
            self._back()
        elif key in scrolls and self.view:
            self._scroll(scrolls[key])
        elif key in ("tab", "shift+tab"):
            self._switch(scene, 1 if key == "tab" else -1)
        else:
            self._travel(scene, key)

    def _travel(self, scene: Scene, key: str) -> None:
        episodes = self.history.episodes
        if key in ("p", " ") and not scene.paused:
            self._paused = self.history.latest
            self._second = self._horizon = scene.second
        elif key in ("p", " ", "end"):
            self._paused = None
        elif key in _SCRUB_COLUMNS:
            self._go_to(scene.second + _SCRUB_COLUMNS[key] * self._column_s)
        elif key == "home":
            self._go_to(self.history.archive.first_second)
        elif key in ("-", "+", "="):
            place = ZOOMS_S.index(self._column_s) + (1 if key == "-" else -1)
            self._column_s = ZOOMS_S[min(max(place, 0), len(ZOOMS_S) - 1)]
        elif key == "[":
            self._jump(next((e for e in episodes if e.raised_second < scene.second), None))
        elif key == "]":
            later = [episode for episode in episodes if episode.raised_second > scene.second]
            self._jump(later[-1] if later else None)
        elif key == "j" and self.view in ("findings", "finding"):
            self._jump(self.selected or next(iter(episodes), None))

    def _open(self, view: str | None) -> None:
        self.view, self.scroll = view, 0
        if self.selected not in self.history.episodes or view is None:
            self.selected = None

    def _enter(self) -> None:
        if self.view == "findings" and self.history.episodes:
            self._open("finding")
            self.selected = self.selected or self.history.episodes[0]
        elif self.view in ("evidence", "finding"):
            self._back()
        else:
            self._open("evidence")

    def _back(self) -> None:
        if self.view:
            self._open("findings" if self.view == "finding" else None)
        else:
            self._paused, self._pinned = None, False

    def _scroll(self, rows: int) -> None:
        episodes = self.history.episodes
        if self.view == "findings" and episodes:
            place = episodes.index(self.selected) if self.selected in episodes else 0
            self.selected = episodes[min(max(place + rows, 0), len(episodes) - 1)]
        else:
            self.scroll = max(self.scroll + (-rows if self.view == "dmon" else rows), 0)

    def _switch(self, scene: Scene, step: int) -> None:
        snapshot = self._paused or self.history.latest
        if snapshot and len(snapshot.seats) > 1:
            place = snapshot.seats.index(scene.seat) + step
            self._seat, self._pinned = snapshot.seats[place % len(snapshot.seats)], True

    def _go_to(self, second: int) -> None:
        """Past the newest Frame lies the live screen."""
        latest, archive = self.history.latest, self.history.archive
        if latest is None or second > latest.second:
            self._paused = None
            return
        self._second, self._horizon = max(second, archive.first_second), latest.second
        self._paused = latest if second == latest.second else archive.at(self._second)

    def _jump(self, episode: Episode | None) -> None:
        if episode:
            self._go_to(episode.raised_second)
            self._seat = self._seat if episode.seat is None else episode.seat
            self._open(None)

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
