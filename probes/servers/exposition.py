"""The few numbers that we need from a Prometheus text page."""

import math
import re
from collections import defaultdict
from functools import lru_cache


def read_metrics(body: bytes, *names: str) -> dict[str, float]:
    """Each metric summed over its labels.

    vLLM's page has thousands of histogram lines, and this runs several times a second: a full
    parser such as prometheus-client's would cost more than all the rest of the monitor.
    """
    totals: dict[str, float] = defaultdict(float)
    for name, text in _pattern(names).findall(body):
        try:
            value = float(text)
        except ValueError:
            continue
        if math.isfinite(value) and 0 <= value < 2**53:
            totals[name.decode()] += value
    return dict(totals)


def whole(value: float | None) -> int | None:
    return None if value is None else round(value)


@lru_cache
def _pattern(names: tuple[str, ...]) -> re.Pattern[bytes]:
    any_name = "|".join(map(re.escape, names))
    return re.compile(rf"^({any_name})(?:\{{.*\}})? +(\S+)".encode(), re.MULTILINE)
