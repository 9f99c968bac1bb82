"""The kernel's units."""

import os

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
TICKS_PER_S = os.sysconf("SC_CLK_TCK")


def pages_in_bytes(counters: dict[str, int], *names: str) -> int | None:
    """The first of these counters that the kernel has."""
    return next((counters[name] * PAGE_BYTES for name in names if name in counters), None)
