"""The first screen. It shares the room below the verdict among the panels."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

from textual.binding import Binding, BindingType

from spilltop.tui.drawing.rows import Row, beside
from spilltop.tui.panels.comparison import comparison_panel
from spilltop.tui.panels.gpus import gpu_panel
from spilltop.tui.panels.hotspots import hotspot_panel
from spilltop.tui.panels.memory import memory_panel
from spilltop.tui.panels.meters import PRECEDENCE
from spilltop.tui.panels.timeline import Timeline
from spilltop.tui.playback.scene import Scene
from spilltop.tui.screens.base import MonitorScreen

Panel = Callable[[Scene, int, int], list[Row]]

_COLUMNS_FROM_WIDTH = 110
_THREE_COLUMNS_FROM_WIDTH = 180
_COLUMNS_FROM_HEIGHT = 20
_HOTSPOT_ROWS = 10
_ANY_HEIGHT = 99
_TIMELINE = None  # it claims rows as the panels do, but is drawn last, in all that they leave


class OverviewScreen(MonitorScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("?", "app.toggle_view('help')", "help"),
        Binding("space", "app.toggle_pause"),
        Binding("home", "oldest"),
        Binding("end", "newest"),
    ]

    def action_oldest(self) -> None:
        self.viewer.go_to_oldest()

    def action_newest(self) -> None:
        self.viewer.go_to_newest()

    def verdict_heights(self, width: int, room: int) -> tuple[int, int]:
        """Narrow panes need more."""
        usual = 3 if room < 28 else 4 if room < 36 else 5 if room < 44 else 6
        most = usual + (2 if width >= 70 else 4)
        return max(min(most, room - 3), min(room, 2)), usual

    def body(self, scene: Scene, width: int, height: int) -> list[Row]:
        timeline = Timeline(scene, width)
        if width >= _COLUMNS_FROM_WIDTH and height >= _COLUMNS_FROM_HEIGHT:
            lower = _in_columns(scene, width, height - timeline.rows_down_to("psi io"))
        else:
            lower = _stacked(scene, width, height, timeline)
        return timeline.rows(height - len(lower)) + lower


def _stacked(scene: Scene, width: int, height: int, timeline: Timeline) -> list[Row]:
    """The panels under the timeline. Each claim is met in turn, if it still fits."""
    panels: list[Panel] = [comparison_panel, gpu_panel, memory_panel, hotspot_panel]
    fullest = {panel: panel(scene, width, _ANY_HEIGHT) for panel in panels}
    gpus = len(scene.frame.gpus)
    claims: list[tuple[Panel | None, int]] = [
        (_TIMELINE, min(timeline.rows_down_to("cpu"), height)),
        (comparison_panel, 3),
        (gpu_panel, 0 if gpus < 2 else 2 + gpus * 20 // (width + 3)),
        (gpu_panel, 0 if gpus < 2 else 1 + gpus),
        (memory_panel, 3 if gpus else 2),
        (_TIMELINE, timeline.rows_down_to("psi mem")),
        (gpu_panel, 1 if gpus < 2 else 0),
        (hotspot_panel, 4),
        *((_TIMELINE, rows + 1) for rows in range(timeline.rows_down_to("psi cpu"))),
        (hotspot_panel, 5),
        (memory_panel, 4),
        (hotspot_panel, 7),
        (comparison_panel, 6),
        (gpu_panel, 3 + gpus),
        (_TIMELINE, timeline.rows_down_to(PRECEDENCE[-1]) + 1),
        (memory_panel, 6),
        (hotspot_panel, max(height // 4, 6)),
    ]
    granted: dict[Panel | None, int] = {}
    for panel, rows in claims:
        # The hotspots keep their rows even when empty, so that the graphs above stay put.
        if panel and not (panel is hotspot_panel and fullest[panel]):
            rows = min(rows, len(fullest[panel]))
        more = rows - granted.get(panel, 0)
        if 0 < more <= height:
            granted[panel] = rows
            height -= more
    lower: list[Row] = []
    for panel in panels:
        if rows := granted.get(panel, 0):
            drawn = fullest[panel] if rows >= len(fullest[panel]) else panel(scene, width, rows)
            lower += drawn + [[]] * (rows - len(drawn))
    return lower


def _in_columns(scene: Scene, width: int, limit: int) -> list[Row]:
    """Memory and GPUs on the left and hotspots on the right, under what needs the whole width."""
    wide = comparison_panel(scene, width, 3)
    left: list[Panel] = [memory_panel, gpu_panel]
    if len(scene.frame.gpus) > 1:
        wide += left.pop()(scene, width, max(limit - len(wide) - 4, limit // 2))
    right: list[Panel] = []
    if scene.server and scene.server.pid is not None:
        right = [hotspot_panel]
        both = {"prefill", "decode"} <= scene.server.profiles.keys()
        if both and width >= _THREE_COLUMNS_FROM_WIDTH:
            right = [partial(hotspot_panel, phase=phase) for phase in ("prefill", "decode")]
    column_width = (width + 2) // (1 + len(right)) - 2
    limit -= len(wide)
    first: list[Row] = []
    for panel in left:
        kept_for_gpu = 2 if panel is not left[-1] and scene.frame.gpus else 0
        if (room := limit - len(first) - kept_for_gpu) > 1:
            first += panel(scene, column_width, room)
    if right:
        first += [[]] * (min(max(limit * 2 // 5, 7), _HOTSPOT_ROWS, limit) - len(first))
    return wide + beside(
        [first, *(p(scene, column_width, len(first)) for p in right)], column_width
    )
