"""The answer: what holds the server back, and what to change."""

from spilltop.diagnosis.frame.finding import SEVERITY_RANK, Finding, Verdict
from spilltop.diagnosis.text import counted, duration
from spilltop.tui.drawing.figures import server_name
from spilltop.tui.drawing.memo import memoized
from spilltop.tui.drawing.rows import MARGIN, Row, Span, blank, clip, join, length, spread, wrap
from spilltop.tui.drawing.styles import FAINT, GOOD, LEVEL_MARKS, LEVEL_STYLES, PLAIN, STRONG, badge
from spilltop.tui.playback.scene import Scene

_INDENT = blank(2)


def verdict_panel(scene: Scene, width: int, height: int, usual_height: int) -> list[Row]:
    """The title and the fix may take `height` rows. Evidence only fills up `usual_height`."""
    others = _others(scene, width) if height >= 4 else []
    return _verdict(scene.verdict, width, height - len(others), usual_height - len(others)) + others


@memoized
def _verdict(verdict: Verdict, width: int, height: int, usual_height: int) -> list[Row]:
    label = (f" {LEVEL_MARKS[verdict.level]} {verdict.label} ", badge(LEVEL_STYLES[verdict.level]))
    fix = _fix(verdict, width, height // 2) if height > 1 else []
    title = (verdict.title, STRONG)
    rows = wrap([MARGIN, label, MARGIN], title, width - 1, height - len(fix), indent=2)
    if height <= 1:
        return rows
    rows += _fix(verdict, width, height - len(rows))
    essential = len(rows)
    for evidence in verdict.evidence:
        proof = wrap([_INDENT, ("· ", FAINT)], (evidence, PLAIN), width - 1)
        if len(rows) + len(proof) <= min(height, usual_height):
            rows += proof
    caveats = _caveats(verdict)
    if caveats and not _annotate(rows, caveats, width) and essential < height:
        rows[height - 1 :] = []
        rows.append([_INDENT, *join(caveats, width - 3)])
    if verdict.level != "waiting" or verdict.unchecked:
        _annotate(rows, [("enter: evidence", FAINT)], width)
    return rows


def _fix(verdict: Verdict, width: int, limit: int) -> list[Row]:
    lead = ("next: " if verdict.level == "waiting" else "fix: ", f"bold {GOOD}")
    return wrap([_INDENT, lead], (verdict.fix, PLAIN), width - 1, limit) if verdict.fix else []


def _caveats(verdict: Verdict) -> list[Span]:
    caveats = []
    if verdict.age_s is not None and verdict.level != "waiting":
        caveats.append((f"as of {duration(verdict.age_s)} ago", PLAIN))
    if verdict.unchecked:
        caveats.append((f"{counted(len(verdict.unchecked), 'rule')} unchecked", FAINT))
    return caveats


def _annotate(rows: list[Row], notes: list[Span], width: int) -> bool:
    """Puts the notes at the end of the first row that has room for them, if any has."""
    note = join(notes)
    for place, row in enumerate(rows):
        if length(row) + length(note) + 3 <= width:
            rows[place] = spread(row, note, width - 1)
            return True
    return False


def _others(scene: Scene, width: int) -> list[Row]:
    """The gravest finding that the verdict does not cover, on whichever server."""
    named = scene.finding
    others = [each for each in scene.frame.findings if each is not named and not each.caused_by]
    if not others:
        return []
    gravest = max(others, key=lambda finding: SEVERITY_RANK[finding.severity])
    mark = f"{LEVEL_MARKS[gravest.severity]} {_where(scene, gravest)}"
    row = [
        _INDENT,
        ("also ", FAINT),
        (mark, LEVEL_STYLES[gravest.severity]),
        (gravest.title, PLAIN),
    ]
    more = f" +{len(others) - 1} more" if len(others) > 1 else ""
    return [[*clip(row, width - 1 - len(more)), (more, FAINT)]]


def _where(scene: Scene, finding: Finding) -> str:
    for server in scene.frame.servers:
        if server.pid == finding.pid and server is not scene.server:
            return f"{server_name(server)} "
    return ""
