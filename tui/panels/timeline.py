"""Every meter on one time axis, under the phase ribbon."""

from spilltop.diagnosis.frame.phase import WORKING
from spilltop.diagnosis.text import duration
from spilltop.tui.drawing.figures import MISSING, optional
from spilltop.tui.drawing.memo import memoized
from spilltop.tui.drawing.rows import Row, Span, blank, flow, length, rule
from spilltop.tui.drawing.styles import ACCENT, FAINT, PHASE_STYLES, PLAIN, STRONG, WARNING
from spilltop.tui.panels.graph import Axis, graph, runs_of
from spilltop.tui.panels.meters import ASIDE_CELLS, Meter, Meters
from spilltop.tui.panels.ribbon import phases, ribbon, time_scale
from spilltop.tui.playback.scene import Scene

_LABEL_CELLS = 9
_FIGURE_CELLS = 11
_ASIDE_FROM_WIDTH = 56
_MAX_METER_ROWS = 10
_MAX_QUIET_METER_ROWS = 3
_TIMED_PHASES = WORKING | {"loading", "stalled"}
_TIME_SCALE_FROM_METERS = 9
_AMPLE_SPARE_ROWS = 12
_FOLDED_FROM_ROOM = 4


class Timeline:
    def __init__(self, scene: Scene, width: int) -> None:
        self._scene, self._width = scene, width
        self._aside_cells = ASIDE_CELLS + 2 if width >= _ASIDE_FROM_WIDTH else 0
        self._left_cells = _LABEL_CELLS + _FIGURE_CELLS + self._aside_cells + 2
        self._axis = Axis.of(scene, max(width - self._left_cells - 1, 1))
        self._meters = list(Meters(scene, self._axis))
        self._phases = phases(scene, self._axis)

    def rows(self, height: int) -> list[Row]:
        scene, axis = self._scene, self._axis
        rows = [rule("timeline", self._width, *self._notes())]
        if any(self._phases):
            rows.append(self._phase_cells() + ribbon(scene, axis, self._phases))
        room = height - len(rows)
        meters, folded = self._fold(room)
        room -= len(folded)
        scaled = room > min(len(meters), _TIME_SCALE_FROM_METERS)
        phase_runs = runs_of([PHASE_STYLES[phase or "unknown"] for phase in self._phases])
        heights = _heights([(meter.rank, meter.weight) for meter in meters], room - scaled)
        for meter, meter_rows in zip(meters, heights, strict=True):
            if meter_rows:
                bars = graph(meter.values, meter.top, meter_rows, meter.runs or phase_runs)
                rows += [
                    self._meter_cells(meter, place, meter_rows) + self._with_cursor(row)
                    for place, row in enumerate(bars)
                ]
        if scaled:
            rows.append([blank(self._left_cells), *time_scale(scene, axis)])
        return (rows + folded)[:height]

    def _fold(self, room: int) -> tuple[list[Meter], list[Row]]:
        """Short of ample room, the lesser meters give a figure and no graph."""
        meters = self._meters
        if room < _FOLDED_FROM_ROOM or room >= len(meters) + _AMPLE_SPARE_ROWS:
            return meters, []
        ranked = sorted(meters, key=lambda meter: meter.rank)
        major = [meter for meter in ranked if meter.ranks_with("psi cpu") or meter.weight]
        if len(major) == len(meters) <= room:
            return meters, []
        graphed = major[: room - 1]
        rest = [meter for meter in ranked if meter not in graphed]
        rest.sort(key=lambda meter: (not meter.weight, meter.figure[1] == FAINT))
        folded = flow(map(_in_brief, rest), self._width)[: room - len(graphed)]
        return [meter for meter in meters if meter in graphed], folded

    def _notes(self) -> list[Span]:
        server = self._scene.server
        notes: list[Span] = []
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
        name, style, aside = MISSING, FAINT, ""
        if server:
            name = ("~" if server.phase_inferred else "") + server.phase.upper()
            style = f"{STRONG} {PHASE_STYLES[server.phase]}"
            if server.phase_inferred:
                aside = "inferred"
            elif server.phase_elapsed_s is not None and server.phase in _TIMED_PHASES:
                aside = f"for {duration(server.phase_elapsed_s)}"
        row = self._cells("phase", (name, style), [(aside, FAINT)])
        return [*row, blank(2)]

    def _meter_cells(self, meter: Meter, place: int, height: int) -> Row:
        """What stands to the left of one row of a graph: its scale, then its name and figure."""
        if place < height - 1:
            scale = "│" if place else f"{meter.top_text} ┐"
            return [blank(self._left_cells - len(scale)), (scale, FAINT)]
        row = self._cells(meter.label, meter.figure, meter.aside)
        return [*row, (" ┘" if height > 1 else "  ", FAINT)]

    def _cells(self, label: str, shown: Span, aside: Row) -> Row:
        text, style = shown
        row = [
            (f" {label}", PLAIN),
            (text.rjust(_LABEL_CELLS + _FIGURE_CELLS - 1 - len(label)), style),
        ]
        if self._aside_cells:
            row += [blank(2), *aside, blank(ASIDE_CELLS - length(aside))]
        return row

    def _with_cursor(self, row: Row) -> Row:
        """While paused, a line runs through the graphs at the moment shown."""
        if not self._scene.paused:
            return row
        column, marked = self._axis.column(self._scene.second), []
        for text, style in row:
            if 0 <= column < len(text):
                cursor = ("│", ACCENT) if text[column] in " _" else (text[column], STRONG)
                marked += [(text[:column], style), cursor, (text[column + 1 :], style)]
            else:
                marked.append((text, style))
            column -= len(text)
        return marked


def _in_brief(meter: Meter) -> Row:
    text, style = meter.figure
    return [(f"{meter.label} ", FAINT), (text.removeprefix("some").lstrip(), style)]


@memoized
def _heights(meters: list[tuple[int, float]], room: int) -> list[int]:
    """From their ranks and weights: one row each for as many as fit, and spare rows by weight."""
    kept = sorted(range(len(meters)), key=lambda n: meters[n][0])[: max(room, 0)]
    heights = [int(n in kept) for n in range(len(meters))]
    most = [_MAX_METER_ROWS if weight else _MAX_QUIET_METER_ROWS for _, weight in meters]
    for _ in range(room - len(kept)):
        if growing := [n for n in kept if heights[n] < most[n]]:
            heights[max(growing, key=lambda n: (meters[n][1] + 0.4) / heights[n])] += 1
    return heights
