"""The screen's colours and marks.

Only the terminal's own sixteen colours are used, on its own background. They suit a light theme
as well as a dark one, and their escape codes are the shortest. Yellow and red mean trouble.
"""

from spilltop.diagnosis.frame.phase import Phase
from spilltop.diagnosis.frame.request import Outcome

Style = str
"""A Rich style, such as "bold red"."""

PLAIN = ""
STRONG = "bold"
FAINT = "dim"
ACCENT = "cyan"
GOOD = "green"
WARNING = "yellow"
CRITICAL = "red"

LEVEL_STYLES = {
    "waiting": PLAIN,
    "ok": GOOD,
    "info": "blue",
    "warning": WARNING,
    "critical": CRITICAL,
}
LEVEL_MARKS = {"waiting": "○", "ok": "●", "info": "◆", "warning": "▲", "critical": "■"}

PHASE_STYLES: dict[Phase, Style] = {
    "unknown": "blue",
    "sleeping": FAINT,
    "idle": FAINT,
    "loading": GOOD,
    "decode": ACCENT,
    "prefill": "magenta",
    "mixed": "blue",
    "stalled": CRITICAL,
}
OUTCOME_STYLES: dict[Outcome, Style] = {
    "running": ACCENT,
    "done": PLAIN,
    "cancelled": PLAIN,
    "truncated": WARNING,
    "failed": CRITICAL,
}


def badge(style: Style) -> Style:
    return f"bold reverse {style}"
