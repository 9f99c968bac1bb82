"""Lengths of time, as people type them."""

import re

_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([a-z]+)")
_UNIT_S = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 7 * 86400}
_CONTRACTED = {"secs": "s", "mins": "m", "hr": "h", "hrs": "h", "wk": "w", "wks": "w"}


def seconds_in(text: str) -> float | None:
    """Of a number with a unit, such as `90s`, `20 min` or `2 days`."""
    if not (match := _DURATION.fullmatch(text.lower())):
        return None
    start = _CONTRACTED.get(match[2], match[2])
    units = (seconds for unit, seconds in _UNIT_S.items() if unit.startswith(start))
    return next((float(match[1]) * seconds for seconds in units), None)
