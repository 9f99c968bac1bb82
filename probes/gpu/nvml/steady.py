"""Spaces out the NVML calls whose answers have stopped changing. Some take 30 ms each."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

HOLD_S = 4.0
_TOLERANCE = 0.05


class SteadyReadings:
    """A reading is held only once two in a row agree, so a passing one is never drawn out."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[Any, float]] = {}

    def get(self, name: str, read: Callable[[], T]) -> T:
        now = time.monotonic()
        value: T
        value, held_until = self._last.get(name, (None, 0.0))
        if now >= held_until:
            previous, value = value, read()
            self._last[name] = value, now + HOLD_S if _agree(previous, value) else 0.0
        return value

    def forget(self) -> None:
        self._last.clear()


def _agree(previous: object, value: object) -> bool:
    if isinstance(previous, float) and isinstance(value, float):
        return math.isclose(previous, value, rel_tol=_TOLERANCE)
    return value is not None and previous == value
