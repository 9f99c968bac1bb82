"""The answer: what holds the server back, and what to change."""

from spilltop.diagnosis.frame.finding import SEVERITY_RANK, Finding, Verdict
from spilltop.diagnosis.text import counted, duration, speed
from spilltop.tui.drawing.figures import server_name
from spilltop.tui.drawing.memo import memoized
from spilltop.tui.drawing.rows import MARGIN, Row, Span, blank, clip, join, length, spread, wrap
from spilltop.tui.drawing.styles import (
    ACCENT,
    FAINT,
    GOOD,
    LEVEL_MARKS,
    LEVEL_STYLES,
    PLAIN,
    STRONG,
    badge,
)
from spilltop.tui.playback.scene import Scene

_INDENT = blank(2)
_FIX_STYLE = f"{STRONG} {GOOD}"


def verdict_panel(scene: Scene, width: int, height: int) -> list[Row]:
    """Always this many rows, so that nothing below moves as findings come and go."""
    named = scene.finding
    return _verdict(scene.verdict, named, _others(scene, named, width), width, height)


@memoized
def _verdict(
    verdict: Verdict, finding: Finding | None, others: list[Row], width: int, height: int
) -> list[Row]:
    """The title and the fix come first, then a suspect, other findings, notes and evidence."""
    unrated = verdict.label == "UNRATED"  # nothing was found, but health was not shown either
    mark, style = LEVEL_MARKS[verdict.level], PLAIN if unrated else LEVEL_STYLES[verdict.level]
    label: Row = [MARGIN, (f" {mark} {verdict.label} ", badge(style)), MARGIN]
    title = (verdict.title, STRONG)
    kept = len(_fix(verdict, finding, width, height // 2))
    rows = wrap(label, title, width - 1, height - kept, indent=2)
    if height <= 1:
        return rows[:height]
    suspect = _suspect(verdict, finding, width, max(height - len(rows) - kept, 0))
    rows += suspect + _fix(verdict, finding, width, height - len(rows) - len(suspect))
    others = others[: height - len(rows)]
    height -= len(others)
    essential = len(rows)
    for evidence in verdict.evidence:
        proof = wrap([_INDENT, ("· ", FAINT)], (evidence, PLAIN), width - 1)
        if len(rows) + len(proof) <= height:
            rows += proof
    rows += [[]] * (height - len(rows))
    notes = _notes(verdict, finding)
    hint = [("enter: evidence", FAINT)] if verdict.level != "waiting" or verdict.unchecked else []
    if _annotate(rows, notes + hint, width):
        return rows + others
    if notes and not _annotate(rows, notes, width):
        if essential < height:
            rows[-1] = [_INDENT, *join(notes, width - 3)]
        else:
            _annotate(rows, notes[:1], width)
    _annotate(rows, hint, width)
    return rows + others


def _fix(verdict: Verdict, finding: Finding | None, width: int, limit: int) -> list[Row]:
    """The predicted speed leads, unless the words give it and are not cut."""
    if not verdict.fix or limit <= 0:
        return []
    name, words = "next" if verdict.level == "waiting" else "fix", (verdict.fix, PLAIN)
    rows = wrap([_INDENT, (f"{name}: ", _FIX_STYLE)], words, width - 1, limit, indent=4)
    predicted = finding.predicted_tokens_per_s if finding else None
    if predicted and (rows[-1][-1][0].endswith("…") or "tok/s" not in verdict.fix):
        lead = [_INDENT, (f"fix, for about {speed(predicted)} tok/s: ", _FIX_STYLE)]
        return wrap(lead, words, width - 1, limit, indent=4)
    return rows


def _suspect(verdict: Verdict, finding: Finding | None, width: int, limit: int) -> list[Row]:
    if finding is None or not finding.suspects or not limit:
        return []
    first, count = finding.suspects[0], len(finding.suspects)
    lead = [_INDENT, (f"suspect 1 of {count}: " if count > 1 else "suspect: ", f"bold {ACCENT}")]
    words = first.cause if first.check in verdict.fix else f"{first.cause}. Check: {first.check}"
    return wrap(lead, (words, PLAIN), width - 1, limit, indent=4)


def _notes(verdict: Verdict, finding: Finding | None) -> list[Span]:
    notes = []
    if finding and finding.lost_time_share:
        notes.append((f"costs {finding.lost_time_share:.0%} of the time", PLAIN))
    if verdict.age_s is not None and verdict.level != "waiting":
        notes.append((f"as of {duration(verdict.age_s)} ago", PLAIN))
    if verdict.unchecked:
        notes.append((f"{counted(len(verdict.unchecked), 'rule')} unchecked", FAINT))
    return notes


def _annotate(rows: list[Row], notes: list[Span], width: int) -> bool:
    """Puts the notes at the end of the last row that has room for them, if any has."""
    note = join(notes)
    for place in reversed(range(len(rows))):
        if length(rows[place]) + length(note) + 3 <= width:
            rows[place] = spread(rows[place], note, width - 1)
            return True
    return False


def _others(scene: Scene, named: Finding | None, width: int) -> list[Row]:
    """The gravest finding that the verdict does not cover, on whichever server."""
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
