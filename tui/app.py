"""Runs the screen over a stream of Frames."""

import asyncio
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from textual import events
from textual.app import App, ComposeResult

from spilltop.diagnosis.frame import Frame
from spilltop.diagnosis.text import duration
from spilltop.tui.drawing.canvas import Canvas
from spilltop.tui.drawing.charset import speaks_unicode
from spilltop.tui.driver import Terminal
from spilltop.tui.layout import Captions, screen_rows
from spilltop.tui.playback.history import GAP_INTERVALS
from spilltop.tui.playback.redraw import worth_drawing
from spilltop.tui.playback.viewer import Viewer

_NOTICE_S = 15
_SILENCE_CHECK_S = 2
_EXIT_PATIENCE_S = 2
"""How long a terminal that takes no output may delay the exit."""


def show(
    frames: Iterator[Frame],
    *,
    banner: str = "",
    save_recording: Callable[[], str] | None = None,
    save_report: Callable[[Frame], str] | None = None,
    on_hotspots: Callable[[bool], None] | None = None,
) -> None:
    """Returns when the user quits. Raises what `frames` raises, and SystemExit after a signal."""
    app = Monitor(frames, banner, save_recording, save_report, on_hotspots)

    def end(number: int, _: object) -> None:
        signal.alarm(_EXIT_PATIENCE_S)
        app.soon(partial(app.exit, return_code=128 + number))

    endings = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
    handlers = {n: signal.signal(n, end) for n in endings if signal.getsignal(n) != signal.SIG_IGN}
    try:
        app.run(mouse=False, loop=app.loop)  # with the mouse left alone, text can be selected
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.alarm(0)
        app.loop.close()
    if app.failure:
        raise app.failure
    if app.return_code:
        raise SystemExit(app.return_code)


class Monitor(App[None], inherit_bindings=False):
    ENABLE_COMMAND_PALETTE = False
    CSS = "Screen { overflow: hidden; }"

    def __init__(
        self,
        frames: Iterator[Frame],
        banner: str,
        save_recording: Callable[[], str] | None,
        save_report: Callable[[Frame], str] | None,
        on_hotspots: Callable[[bool], None] | None,
    ) -> None:
        super().__init__(driver_class=Terminal, ansi_color=True)
        self.loop = asyncio.new_event_loop()
        self.failure: BaseException | None = None
        self._frames, self._on_hotspots = frames, on_hotspots
        self._save_recording, self._save_report = save_recording, save_report
        offered = {"w save": save_recording, "m report": save_report}
        self._captions = Captions(banner, save_keys=tuple(k for k in offered if offered[k]))
        self._canvas = Canvas(self._write, unicode=speaks_unicode(), colour=not self.no_color)
        self._viewer = Viewer()
        self._viewer_lock = threading.Lock()
        self._received_at = self._noticed_at = time.monotonic()
        self._interval_s = math.inf
        self._ended = self._draw_due = False

    def compose(self) -> ComposeResult:
        yield self._canvas

    def on_mount(self) -> None:
        threading.Thread(target=self._receive, name="frames", daemon=True).start()
        self.set_interval(_SILENCE_CHECK_S, self._check_captions)

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw, afresh=True)

    def on_key(self, event: events.Key) -> None:
        event.prevent_default()
        key = event.character if event.character and event.is_printable else event.key
        if key in ("q", "ctrl+c"):
            self.exit()
            return
        if key == "ctrl+z":
            self.action_suspend_process()
            return
        self._captions.notice = ""
        with self._viewer_lock:
            was_open = self._viewer.view == "hotspots"
            self._viewer.press(key)
            scene = self._viewer.scene()
        if self._on_hotspots and was_open != (self._viewer.view == "hotspots"):
            self._on_hotspots(not was_open)
        if key == "w" and self._save_recording:
            self._save(self._save_recording)
        elif key == "m" and self._save_report and scene:
            self._save(partial(self._save_report, scene.frame))
        self._draw(afresh=key == "ctrl+l")

    def soon(self, action: Callable[[], object]) -> None:
        """Runs it on the screen's thread, unless the screen has closed."""
        with suppress(RuntimeError):
            self.loop.call_soon_threadsafe(self.call_later, action)

    def _receive(self) -> None:
        """Frames go into the history on this thread, so a slow terminal loses none of them."""
        drawn = None
        try:
            for frame in self._frames:
                if self.loop.is_closed():
                    return
                with self._viewer_lock:
                    self._viewer.receive(frame)
                now = time.monotonic()
                self._interval_s = now - self._received_at if drawn else math.inf
                self._received_at = now
                wanted = self._captions.status or self._viewer.view == "dmon"
                if wanted or worth_drawing(frame, drawn):
                    drawn = frame
                    if not self._draw_due:  # a slow terminal skips to the newest Frame
                        self._draw_due = True
                        self.soon(self._draw)
        except BaseException as error:
            self.failure = error
            self.soon(self.exit)
        else:
            self._ended = True
            self.soon(self._draw)

    def _draw(self, afresh: bool = False) -> None:
        self._draw_due = False
        self._captions.status = self._status()
        with self._viewer_lock:
            rows = screen_rows(self._viewer, self._captions, *self.size)
        self._canvas.show(rows, self.size.width, afresh=afresh)

    def _write(self, codes: str) -> None:
        if self._driver:
            self._driver.write(codes)

    def _status(self) -> str:
        if self._ended:
            return "ENDED"
        silent_s = time.monotonic() - self._received_at
        if silent_s > GAP_INTERVALS * max(self._interval_s, 1):
            return f"STALE {duration(silent_s)}"
        return ""

    def _check_captions(self) -> None:
        if self._captions.notice and time.monotonic() - self._noticed_at > _NOTICE_S:
            self._announce("")
        elif self._status() != self._captions.status:
            self._draw()

    def _save(self, save: Callable[[], str]) -> None:
        def run() -> None:
            try:
                outcome = save()
            except Exception as error:  # a failed save must not end the monitor
                outcome = f"could not save: {error}"
            self.soon(partial(self._announce, outcome))

        self._announce("saving…")
        threading.Thread(target=run, name="save", daemon=True).start()

    def _announce(self, notice: str) -> None:
        self._captions.notice, self._noticed_at = notice, time.monotonic()
        self._draw()
