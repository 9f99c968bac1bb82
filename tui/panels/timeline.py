"""Every meter on one time axis, under the phase ribbon."""

from spilltop.diagnosis.frame.phase import WORKING
from spilltop.diagnosis.text import duration
from spilltop.tui.drawing.figures import MISSING, optional
from spilltop.tui.drawing.rows import Row, Span, blank, flow, rule
from spilltop.tui.drawing.styles import ACCENT, FAINT, PHASE_INKS, PLAIN, STRONG, WARNING
from spilltop.tui.panels.graph import Axis, graph, runs_of
from spilltop.tui.panels.lanes import ASIDE_CELLS, Lane, Lanes
from spilltop.tui.panels.ribbon import phases, ribbon, time_scale
from spilltop.tui.scene import Scene

_LABEL_CELLS = 9
_FIGURE_CELLS = 11
_ASIDE_FROM_WIDTH = 56
_MAX_LANE_ROWS = 10
_MAX_QUIET_LANE_ROWS = 3
_TIMED_PHASES = WORKING | {"loading", "stalled"}
_TIME_SCALE_FROM_LANES = 9
_AMPLE_SPARE_ROWS = 12


class Timeline:
    def __init__(self, scene: Scene, width: int) -> None:
        self._scene, self._width = scene, width
        self._aside_cells = ASIDE_CELLS + 2 if width >= _ASIDE_FROM_WIDTH else 0
        self._left_cells = _LABEL_CELLS + _FIGURE_CELLS + self._aside_cells + 2
        self._axis = Axis.of(scene, max(width - self._left_cells - 1, 1))
        self._lanes = list(Lanes(scene, self._axis))
        self._phases = phases(scene, self._axis)

    def rows_down_to(self, standing: str) -> int:
        """The height that shows this lane, and every one that takes precedence."""
        lanes = sum(lane.ranks_with(standing) for lane in self._lanes)
        return 1 + any(self._phases) + lanes

    def rows(self, height: int) -> list[Row]:
        scene, axis = self._scene, self._axis
        rows = [rule("timeline", self._width, *self._notes())]
        if any(self._phases):
            rows.append(self._phase_cells() + ribbon(scene, axis, self._phases))
        room = height - len(rows)
        lanes, folded = self._fold(room)
        room -= len(folded)
        scaled = room > min(len(lanes), _TIME_SCALE_FROM_LANES)
        phase_runs = runs_of(PHASE_INKS[phase or "unknown"] for phase in self._phases)
        for lane, lane_rows in zip(lanes, _heights(lanes, room - scaled), strict=True):
            if lane_rows:
                bars = graph(lane.values, lane.top, lane_rows, lane.runs or phase_runs)
                rows += [
                    self._lane_cells(lane, place, lane_rows) + self._with_cursor(row)
                    for place, row in enumerate(bars)
                ]
        if scaled:
            rows.append([blank(self._left_cells), *time_scale(scene, axis)])
        return (rows + folded)[:height]

    def _fold(self, room: int) -> tuple[list[Lane], list[Row]]:
        """Short of ample room, minor meters that are quiet give a figure and no graph."""
        major = [lane for lane in self._lanes if lane.ranks_with("psi cpu") or lane.weight]
        minor = [lane for lane in self._lanes if lane not in major]
        if not len(major) + 1 < room < len(self._lanes) + _AMPLE_SPARE_ROWS:
            return self._lanes, []
        figures = [[(" ".join([lane.label, *lane.figure[0].split()]), FAINT)] for lane in minor]
        return major, flow(figures, self._width)[: room - len(major) - 1]

    def _notes(self) -> list[Span]:
        server, notes = self._scene.server, []
        if server and server.phase in ("prefill", "mixed"):
            ink = PHASE_INKS["prefill"]
            notes += [
                optional(server.prefill_progress, "prefill {:.0%}".format, ink),
                optional(server.prefill_left_s, lambda left: f"{duration(left)} left", ink),
            ]
            if server.phase_inferred or not self._aside_cells:  # otherwise it is beside the phase
                spent_s = server.phase_elapsed_s
                notes.append(optional(spent_s, lambda spent: f"{duration(spent)} so far", ink))
        if server and server.phase_inferred:
            notes.append((f"phase inferred from {server.phase_source}", FAINT))
        if server:
            if (server.busy_slots or 0) > 1:
                notes.append((f"{server.busy_slots} of {server.slots or '?'} slots busy", PLAIN))
            notes += [
                optional(server.queued_requests or None, "{} queued".format, WARNING),
                optional(server.preemptions_per_s or None, "{:.1f} preemptions/s".format, WARNING),
            ]
        if len(self._scene.gpus) > 1:
            notes.append((f"busiest of {len(self._scene.gpus)} GPUs", FAINT))
        return [*notes, (f"{duration(self._axis.stop - self._axis.start)} across", FAINT)]

    def _phase_cells(self) -> Row:
        server = self._scene.server
        name, ink, aside = MISSING, FAINT, ""
        if server:
            name = ("~" if server.phase_inferred else "") + server.phase.upper()
            ink = f"{STRONG} {PHASE_INKS[server.phase]}"
            if server.phase_inferred:
                aside = "inferred"
            elif server.phase_elapsed_s is not None and server.phase in _TIMED_PHASES:
                aside = f"for {duration(server.phase_elapsed_s)}"
        row = self._cells("phase", (name, ink), [(aside, FAINT)])
        return [*row, blank(2)]

    def _lane_cells(self, lane: Lane, place: int, height: int) -> Row:
        """What stands to the left of one row of a graph: its scale, then its name and figure."""
        if place < height - 1:
            scale = "│" if place else f"{lane.top_text} ┐"
            return [blank(self._left_cells - len(scale)), (scale, FAINT)]
        row = self._cells(lane.label, lane.figure, lane.aside)
        return [*row, (" ┘" if height > 1 else "  ", FAINT)]

    def _cells(self, label: str, shown: Span, aside: Row) -> Row:
        text, ink = shown
        row = [
            (f" {label}", PLAIN),
            (text.rjust(_LABEL_CELLS + _FIGURE_CELLS - 1 - len(label)), ink),
        ]
        if self._aside_cells:
            row += [blank(2), *aside, blank(ASIDE_CELLS - sum(len(text) for text, _ in aside))]
        return row

    def _with_cursor(self, row: Row) -> Row:
        """While paused, a line runs through the graphs at the moment shown."""
        if not self._scene.paused:
            return row
        column, marked = self._axis.column(self._scene.second), []
        for text, ink in row:
            if 0 <= column < len(text):
                cursor = ("│", ACCENT) if text[column] in " _" else (text[column], STRONG)
                marked += [(text[:column], ink), cursor, (text[column + 1 :], ink)]
            else:
                marked.append((text, ink))
            column -= len(text)
        return marked


def _heights(lanes: list[Lane], room: int) -> list[int]:
    """One row each for as many lanes as fit. Spare rows are dealt out by weight."""
    kept = sorted(range(len(lanes)), key=lambda n: lanes[n].rank)[: max(room, 0)]
    heights = [int(n in kept) for n in range(len(lanes))]
    most = [_MAX_LANE_ROWS if lane.weight else _MAX_QUIET_LANE_ROWS for lane in lanes]
    for _ in range(room - len(kept)):
        if growing := [n for n in kept if heights[n] < most[n]]:
            heights[max(growing, key=lambda n: (lanes[n].weight + 0.4) / heights[n])] += 1
    return heights
