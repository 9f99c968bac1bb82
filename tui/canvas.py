"""The one widget: it shows rows, and repaints only those that changed."""

from functools import cache
from itertools import zip_longest

from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from spilltop.diagnosis.text import plain
from spilltop.tui.charset import to_ascii
from spilltop.tui.inks import Ink
from spilltop.tui.rows import Row, fit


class Canvas(Widget):
    def __init__(self, *, unicode: bool) -> None:
        super().__init__()
        self._unicode = unicode
        self._rows: list[Row] = []

    def show(self, rows: list[Row]) -> None:
        changed = [y for y, (old, new) in enumerate(zip_longest(self._rows, rows)) if old != new]
        self._rows = rows
        if changed:
            width = self.size.width
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def render_line(self, y: int) -> Strip:
        width = self.size.width
        row = fit(self._rows[y] if y < len(self._rows) else [], width)
        texts = [plain(text) if self._unicode else to_ascii(plain(text)) for text, _ in row]
        return Strip(
            [Segment(t, _style(ink)) for t, (_, ink) in zip(texts, row, strict=True) if t], width
        )


@cache
def _style(ink: Ink) -> Style:
    return Style.parse(ink)
