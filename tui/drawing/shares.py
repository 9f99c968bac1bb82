"""One bar of parts, each followed by its name."""

from collections.abc import Sequence
from typing import NamedTuple

from spilltop.tui.drawing.rows import Row, cells
from spilltop.tui.drawing.styles import PLAIN, Style

_LEAST_BAR_CELLS = 8
_LEAST_SHARE = 0.02


class Part(NamedTuple):
    name: str
    amount: float
    style: Style
    detail: str = ""
    """Follows the name, where there is room."""


def share_bar(parts: Sequence[Part], width: int) -> Row:
    """Short of room, the details give way, and then the parts: the smallest first."""
    whole = sum(part.amount for part in parts if part.amount > 0)
    shown = [part for part in parts if part.amount > _LEAST_SHARE * whole]
    while shown and (room := width - sum(map(_label_cells, shown))) < _LEAST_BAR_CELLS:
        detailed = [part for part in shown if part.detail]
        if len(shown) == 1 and not detailed:
            break
        least = min(detailed or shown, key=lambda part: part.amount)
        place = shown.index(least)
        shown[place : place + 1] = [Part(least.name, least.amount, least.style)] if detailed else []
    row: Row = []
    for part in shown:
        filled = int(part.amount / whole * room)
        row += [("█" * filled or "│", part.style), (f" {part.name}{part.detail} ", PLAIN)]
    return row


def _label_cells(part: Part) -> int:
    return cells(part.name + part.detail) + 3
