"""Draws series on a shared time axis."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import groupby, repeat

from spilltop.tui.drawing.rows import Row
from spilltop.tui.drawing.styles import FAINT, Style
from spilltop.tui.playback.scene import Scene
from spilltop.tui.playback.series import NO_VALUE, Owner

Runs = list[tuple[int, int, Style]]
"""The first column, the column after the last, and the style of each stretch of a graph."""

_BASELINE = re.compile("_+|[^_]+")
_NOISE_SHARE = 0.02
"""Less than this much of the scale is drawn as zero, which keeps a quiet graph still."""


@dataclass(frozen=True)
class Axis:
    start: int
    columns: int
    column_s: int

    @classmethod
    def of(cls, scene: Scene, columns: int) -> "Axis":
        """Ends at the present, or a third of its length after a moment in the past.

        A history that is shorter than the axis starts at its left end.
        """
        step = scene.column_s
        last_column = min(scene.end_second // step, scene.second // step + columns // 3)
        first_column = max(last_column + 1 - columns, scene.history.archive.first_second // step)
        return cls(min(first_column, scene.second // step) * step, columns, step)

    @property
    def stop(self) -> int:
        return self.start + self.columns * self.column_s

    def column(self, second: int) -> int:
        return (second - self.start) // self.column_s

    def chunks(self, values: list[float]) -> list[list[float]]:
        return [values[at : at + self.column_s] for at in range(0, len(values), self.column_s)]

    def values(self, scene: Scene, owner: Owner, name: str) -> list[float]:
        """One for each second. What came after a pause is left out, so the graph holds still."""
        if not scene.paused:
            return scene.history.values(owner, name, self.start, self.stop)
        stop = min(self.stop, scene.end_second + 1)
        return scene.history.values(owner, name, self.start, stop) + [NO_VALUE] * (self.stop - stop)

    def peaks(self, scene: Scene, owners: list[Owner], name: str) -> list[float]:
        """The highest value in each column, so that zooming out hides no spike."""
        values = self.values(scene, owners[0], name)
        for owner in owners[1:]:
            values = list(map(max, values, self.values(scene, owner, name)))
        return values if self.column_s == 1 else list(map(max, self.chunks(values)))


def runs_of(styles: Iterable[Style]) -> Runs:
    runs: Runs = []
    for style, group in groupby(styles):
        start = runs[-1][1] if runs else 0
        runs.append((start, start + len(list(group)), style))
    return runs


@lru_cache(64)
def round_up(value: float) -> float:
    """The top of a scale that holds this value."""
    power = 10.0 ** math.floor(math.log10(value))
    return next((s * power for s in (1, 1.5, 2, 3, 4, 5, 6, 8) if s * power >= value), 10 * power)


def graph(values: list[float], top: float, height: int, runs: Runs) -> list[Row]:
    """Bars on a baseline. Where there is no value there is no baseline either."""
    # Each column becomes a character: 0 for no value, 1 for zero, then one for each step.
    levels = bytes(map(bisect_right, repeat(_thresholds(top, height)), values)).decode("latin-1")
    rows = []
    for floor in reversed(range(height)):
        line = levels.translate(_glyphs(floor))
        row: Row = []
        for start, stop, style in runs:
            text = line[start:stop]
            if "_" in text:
                pieces = _BASELINE.findall(text)
                row += [(piece, FAINT if piece[0] == "_" else style) for piece in pieces]
            else:
                row.append((text, style))
        rows.append(row)
    return rows


@lru_cache(64)
def _thresholds(top: float, height: int) -> list[float]:
    """The least value of each level but the first. A value takes its nearest step."""
    steps = height * 8 - 1  # the last eighth stays clear, to part this graph from the one above
    noise = top * _NOISE_SHARE
    return [0.0, noise, *(max((step + 0.5) * top / steps, noise) for step in range(1, steps))]


@cache
def _glyphs(floor: int) -> str:
    """What each level looks like, this many rows above the baseline."""
    return " " + (" " * 8 * floor + " " if floor else "_") + "▁▂▃▄▅▆▇".ljust(255, "█")
