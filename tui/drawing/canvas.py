"""The one widget. It shows rows, and sends the terminal only the cells that changed.

Textual paints it whole through the Line API, at the start and after a resize. Its own partial
updates resend each changed row, which is most of the screen while graphs scroll.
"""

import re
from collections.abc import Callable
from functools import cache
from itertools import groupby
from operator import ne
from typing import NamedTuple

from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from spilltop.diagnosis.text import plain
from spilltop.tui.drawing.charset import to_ascii
from spilltop.tui.drawing.rows import Row, fit, is_narrow
from spilltop.tui.drawing.styles import PLAIN, Ink

# Over a few unchanged cells, writing them again is shorter than moving the cursor.
_CHANGED = re.compile(b"\1+(?:\0{1,3}\1+)*")


class Line(NamedTuple):
    text: str
    inks: list[Ink]
    """One for each character."""


class Canvas(Widget):
    def __init__(self, write: Callable[[str], None], *, unicode: bool, colour: bool) -> None:
        super().__init__()
        self._write, self._unicode, self._colour = write, unicode, colour
        self._rows: list[Row] = []
        self._lines: list[Line] = []
        self._width = 0

    def show(self, rows: list[Row], width: int, *, afresh: bool = False) -> None:
        if afresh or width != self._width or len(rows) != len(self._rows):
            self._width = width
            self._lines = [self._line(row) for row in rows]
            self.refresh()
        else:
            patches = []
            for y, (old, new) in enumerate(zip(self._rows, rows, strict=True)):
                if old != new:
                    shown, self._lines[y] = self._lines[y], self._line(new)
                    patches.append(patch(y, shown, self._lines[y], colour=self._colour))
            self._write("".join(patches))
        self._rows = rows

    def render_lines(self, crop: Region) -> list[Strip]:
        """Without Textual's cache, which knows nothing of the patches."""
        return [self.render_line(y).crop_extend(crop.x, crop.right, None) for y in crop.line_range]

    def render_line(self, y: int) -> Strip:
        line = self._lines[y] if y < len(self._lines) else Line("", [])
        spans = _spans(line, 0, len(line.text))
        return Strip(Segment(text, _style(ink, self._colour)) for text, ink in spans)

    def _line(self, row: Row) -> Line:
        texts, inks = [], []
        for text, ink in fit(row, self._width):
            texts.append(plain(text) if self._unicode else to_ascii(plain(text)))
            inks += [ink] * len(texts[-1])
        return Line("".join(texts), inks)


def patch(y: int, old: Line, new: Line, *, colour: bool) -> str:
    """The escape codes and text that turn one line into the other."""
    stretches = [(0, len(new.text))]
    if is_narrow(old.text + new.text):
        changed = bytes(map(ne, zip(*old, strict=True), zip(*new, strict=True)))
        stretches = [match.span() for match in _CHANGED.finditer(changed)]
    codes: list[str] = []
    current = PLAIN
    for start, stop in stretches:
        codes.append(f"\x1b[{start + 1}G" if codes else f"\x1b[{y + 1};{start + 1}H")
        for text, ink in _spans(new, start, stop):
            codes.append(text if ink == current else _switch_to(ink, colour) + text)
            current = ink
    return "".join(codes) + ("" if current == PLAIN else _switch_to(PLAIN, colour))


def _spans(line: Line, start: int, stop: int) -> Row:
    spans = []
    for ink, run in groupby(line.inks[start:stop]):
        stop = start + len(list(run))
        spans.append((line.text[start:stop], ink))
        start = stop
    return spans


@cache
def _style(ink: Ink, colour: bool) -> Style:
    return Style.parse(ink) if colour else Style.parse(ink).without_color


@cache
def _switch_to(ink: Ink, colour: bool) -> str:
    """Resets the style and sets this one, in a single code."""
    opening = _style(ink, colour).render(" ").partition(" ")[0]
    return opening.replace("[", "[0;") or "\x1b[m"
