"""The two rows that frame the graphs: the phase ribbon above and the time scale below."""

from itertools import groupby

from spilltop.diagnosis.frame.finding import SEVERITY_RANK
from spilltop.diagnosis.frame.phase import Phase
from spilltop.tui.drawing.rows import MARGIN, Row
from spilltop.tui.drawing.styles import FAINT, LEVEL_MARKS, LEVEL_STYLES, PHASE_STYLES
from spilltop.tui.panels.graph import Axis
from spilltop.tui.playback.scene import Scene
from spilltop.tui.playback.series import KEPT_S, PHASES

_RESTING: dict[Phase | None, str] = {None: " ", "unknown": "?", "sleeping": "z", "idle": "·"}
_TICK_STEPS_S = (15, 30, 60, 120, 300, 600, 1200, 1800)
_TICK_SPACING = 14


def phases(scene: Scene, axis: Axis) -> list[Phase | None]:
    codes = axis.values(scene, ("server", scene.seat), "phase")
    if axis.column_s > 1:
        codes = [_prevailing(chunk) for chunk in axis.chunks(codes)]
    return [None if code < 0 else PHASES[int(code)] for code in codes]


def _prevailing(codes: list[float]) -> float:
    """A stall outweighs any work, and any work outweighs rest."""

    def weight(code: float) -> tuple[bool, bool, bool, int]:
        phase = None if code < 0 else PHASES[int(code)]
        return phase == "stalled", phase not in _RESTING, code >= 0, codes.count(code)

    return max(set(codes), key=weight)


def ribbon(scene: Scene, axis: Axis, column_phases: list[Phase | None]) -> Row:
    """A band for each stretch of work, named in capitals, or in lower case if it is inferred."""
    inferred = axis.peaks(scene, [("server", scene.seat)], "inferred")
    row: Row = []
    for (phase, guessed), group in groupby(zip(column_phases, inferred, strict=True)):
        width = len(list(group))
        if phase is None or phase in _RESTING:
            row.append((_RESTING[phase] * width, FAINT))
            continue
        name = f"~{phase}" if guessed > 0 else phase.upper()
        text = name.center(width) if width >= len(name) else name.lstrip("~")[0].center(width)
        row.append((text, f"reverse {PHASE_STYLES[phase]}"))
    return row


def time_scale(scene: Scene, axis: Axis) -> Row:
    """Times before the end_second, and a mark where each finding was raised."""
    line = [MARGIN] * axis.columns
    raised = [
        episode
        for episode in scene.history.episodes
        if axis.start <= episode.raised_second < min(axis.stop, scene.end_second + 1)
        and episode.seat in (None, scene.seat)
    ]
    for episode in sorted(raised, key=lambda each: SEVERITY_RANK[each.finding.severity]):
        severity = episode.finding.severity
        line[axis.column(episode.raised_second)] = LEVEL_MARKS[severity], LEVEL_STYLES[severity]
    spacing_s = max(_TICK_SPACING, axis.columns // 7) * axis.column_s
    step_s = next((step for step in _TICK_STEPS_S if step >= spacing_s), _TICK_STEPS_S[-1])
    for ago_s in range(0, min(scene.end_second - axis.start, KEPT_S) + 1, step_s):
        text = f"-{ago_s} s" if ago_s % 60 else f"-{ago_s // 60} min"
        text = f"{text if ago_s else '' if scene.paused else 'now'}╵"
        end = axis.column(scene.end_second - ago_s) + 1
        if end >= len(text) and line[end - len(text) : end] == [MARGIN] * len(text):
            line[end - len(text) : end] = [(character, FAINT) for character in text]
    groups = groupby(line, key=lambda span: span[1])
    return [("".join([text for text, _ in group]), style) for style, group in groups]
