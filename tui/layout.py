"""The whole screen: header, verdict, the overview or a view, and the keys."""

from collections.abc import Callable
from dataclasses import dataclass

from spilltop.tui.drawing.rows import GAP, MARGIN, Row, join, rule, wrap
from spilltop.tui.drawing.styles import ACCENT, FAINT, STRONG
from spilltop.tui.overview import overview
from spilltop.tui.panels.header import header
from spilltop.tui.panels.verdict import verdict_panel
from spilltop.tui.playback.viewer import Viewer
from spilltop.tui.scene import Scene
from spilltop.tui.screens.dmon import dmon_page
from spilltop.tui.screens.evidence import episode_page, evidence_page
from spilltop.tui.screens.findings import findings_page
from spilltop.tui.screens.help import help_page
from spilltop.tui.screens.hotspots import hotspots_page
from spilltop.tui.screens.page import Page
from spilltop.tui.screens.requests import requests_page
from spilltop.tui.screens.sources import sources_page

_PAGES: dict[str, Callable[[Scene, int], Page]] = {
    "help": help_page,
    "evidence": evidence_page,
    "hotspots": hotspots_page,
    "dmon": dmon_page,
    "requests": requests_page,
    "sources": sources_page,
}
_HEADER_FROM_HEIGHT = 5
_FOOTER_FROM_HEIGHT = 10


@dataclass
class Captions:
    """What the app has to say, beside the Frames."""

    banner: str = ""
    status: str = ""
    """Why no Frames are coming."""
    notice: str = ""
    """Stands in for the keys, for a while."""
    save_keys: tuple[str, ...] = ()


def screen_rows(viewer: Viewer, captions: Captions, width: int, height: int) -> list[Row]:
    scene = viewer.scene()
    if scene is None:
        waiting = captions.status or "taking the first readings"
        return [[(" spilltop", STRONG), GAP, (waiting, FAINT), GAP, (captions.banner, ACCENT)]]
    rows = header(scene, width, captions.banner, captions.status)
    rows = rows if height >= _HEADER_FROM_HEIGHT else []
    footer = [_keys(viewer, scene, captions, width)] if height >= _FOOTER_FROM_HEIGHT else []
    if captions.notice:
        footer = wrap([MARGIN], (captions.notice, f"{STRONG} {ACCENT}"), width - 1, 3)
    room = height - len(rows) - len(footer)
    rows += verdict_panel(scene, width, *((1, 1) if viewer.view else _verdict_heights(width, room)))
    room = max(height - len(rows) - len(footer), 0)
    if room > 1:
        rows += _view(viewer, scene, width, room) if viewer.view else overview(scene, width, room)
    return (rows + [[]] * (height - len(rows) - len(footer)) + footer)[:height]


def _verdict_heights(width: int, room: int) -> tuple[int, int]:
    """The most rows that it may take, and the usual number. Narrow panes need more."""
    usual = 3 if room < 28 else 4 if room < 36 else 5 if room < 44 else 6
    most = usual + (2 if width >= 70 else 4)
    return max(min(most, room - 3), min(room, 2)), usual


def _view(viewer: Viewer, scene: Scene, width: int, height: int) -> list[Row]:
    if viewer.view == "finding" and viewer.selected:
        page = episode_page(viewer.selected, width)
    elif viewer.view in _PAGES:
        page = _PAGES[viewer.view](scene, width)
    else:
        page = findings_page(scene, width, viewer.selected)
    heading = page.heading[-max(height - 2, 1) :]
    viewer.page_rows = room = max(height - 1 - len(heading), 1)
    hidden = max(len(page.rows) - room, 0)
    if page.selected:
        viewer.scroll = min(max(viewer.scroll, page.selected.stop - room), page.selected.start)
    viewer.scroll = min(viewer.scroll, hidden)
    first = hidden - viewer.scroll if page.from_end else viewer.scroll
    place = f"↑↓ {first + 1}-{first + room} of {len(page.rows)}" if hidden else ""
    title = rule(page.title, width, (place, FAINT))
    return [title, *heading, *page.rows[first : first + room]][:height]


def _keys(viewer: Viewer, scene: Scene, captions: Captions, width: int) -> Row:
    """The keys that matter here. Those that do not fit are in the help."""
    keys = ["q quit", "esc back" if viewer.view else "? help"]
    if viewer.view == "findings":
        keys += ["enter detail", "j jump there"]
    elif viewer.view == "finding":
        keys += ["j jump there"]
    elif scene.paused:
        keys += ["p live", "←→ scrub", "-+ zoom", "[] finding"]
    if len(scene.frame.servers) > 1:
        keys.append("tab server")
    keys += ["f findings", "h hotspots", "d dmon", "r requests", "s sources"]
    keys += [*([] if scene.paused else ["p pause", "← rewind", "-+ zoom"]), *captions.save_keys]
    hints = [key.partition(" ") for key in keys]
    parts = [[(key, STRONG), (f" {meaning}", FAINT)] for key, _, meaning in hints]
    return [MARGIN, *join(parts, width - 1, GAP)]
