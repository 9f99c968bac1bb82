"""The answer: what holds the server back, and what to change."""

from spilltop.diagnosis.frame import SEVERITY_RANK, Finding
from spilltop.diagnosis.text import counted, duration
from spilltop.tui.figures import server_name
from spilltop.tui.inks import FAINT, GOOD, LEVEL_INKS, LEVEL_MARKS, PLAIN, STRONG, badge
from spilltop.tui.rows import MARGIN, Row, blank, clip, join, length, spread, wrap
from spilltop.tui.scene import Scene

_INDENT = blank(2)
_HANGING_WIDTH = 70
"""In a narrower pane the title does not hang after the label: it needs the whole width."""


def verdict_panel(scene: Scene, width: int, height: int) -> list[Row]:
    verdict = scene.verdict
    lead = [MARGIN, *label(verdict.level, verdict.label), MARGIN]
    if height <= 1:
        return [clip([*lead, (verdict.title, STRONG)], width)]
    others = _others(scene, width) if height >= 4 else []
    height -= len(others)
    notes = _notes(scene, width)
    kept_for_fix = min(len(_fix(scene, width, height)), height // 2)
    if width >= _HANGING_WIDTH or height - kept_for_fix < 2:
        rows = wrap(lead, (verdict.title, STRONG), width - 1, height - kept_for_fix)
    else:
        room = width - length(lead) - 1
        rows = [spread(lead, clip(_notes(scene, room), room), width - 1)]
        rows += wrap([_INDENT], (verdict.title, STRONG), width, height - kept_for_fix - 1)
        notes = []
    rows += _fix(scene, width, height - len(rows))
    for evidence in verdict.evidence:
        proof = wrap([_INDENT, ("· ", FAINT)], (evidence, PLAIN), width - 1)
        if len(rows) + len(proof) <= height:
            rows += proof
    return _annotated(rows, notes, width, height) + others


def label(level: str, text: str) -> Row:
    return [(f" {LEVEL_MARKS[level]} {text} ", badge(LEVEL_INKS[level]))]


def _fix(scene: Scene, width: int, limit: int) -> list[Row]:
    fix = scene.verdict.fix
    if fix:
        return wrap([_INDENT, ("fix: ", f"bold {GOOD}")], (fix, PLAIN), width - 1, limit)
    if scene.verdict.level == "waiting" and not scene.server and scene.frame.host:
        offer = "`spilltop demo` plays a recording of a server in trouble"
        return wrap([_INDENT], (offer, PLAIN), width - 1, limit)
    return []


def _notes(scene: Scene, width: int) -> Row:
    verdict = scene.verdict
    age = "" if verdict.age_s is None else f"{duration(verdict.age_s)} ago"
    unchecked = verdict.unchecked and f"{counted(len(verdict.unchecked), 'check')} not possible"
    return join([(age, PLAIN), (unchecked or "", FAINT)], width)


def _annotated(rows: list[Row], notes: Row, width: int, height: int) -> list[Row]:
    """The notes go at the end of a row with room for them, if need be in place of evidence."""
    if not notes:
        return rows
    notes = [MARGIN, MARGIN, *notes]
    roomy = (n for n, row in enumerate(rows) if length(row) + length(notes) < width)
    place = next(roomy, min(len(rows), height - 1))
    if place < len(rows) and place < 2 and length(rows[place]) + length(notes) >= width:
        return rows
    rows = [*rows, []] if place == len(rows) else rows
    rows[place] = spread(rows[place], notes, width - 1)
    return rows


def _others(scene: Scene, width: int) -> list[Row]:
    """The gravest finding that the verdict does not cover, on whichever server."""
    named = scene.finding
    others = [each for each in scene.frame.findings if each is not named and not each.caused_by]
    if not others:
        return []
    gravest = max(others, key=lambda finding: SEVERITY_RANK[finding.severity])
    mark = f"{LEVEL_MARKS[gravest.severity]} {_where(scene, gravest)}"
    row = [_INDENT, ("also ", FAINT), (mark, LEVEL_INKS[gravest.severity]), (gravest.title, PLAIN)]
    more = f" +{len(others) - 1} more" if len(others) > 1 else ""
    return [[*clip(row, width - 1 - len(more)), (more, FAINT)]]


def _where(scene: Scene, finding: Finding) -> str:
    for server in scene.frame.servers:
        if server.pid == finding.pid and server is not scene.server:
            return f"{server_name(server)} "
    return ""
