"""What perf and py-spy have in common."""

from typing import Protocol

from spilltop.probes.readings.profile import HardwareCounters, Hit
from spilltop.probes.runtime.unavailable import Unavailable

LONGEST_NAME = 200
"""Symbols are cut here: a C++ template's name can run to kilobytes."""


class Tool(Protocol):
    """A tool attached to one process. Its constructor and `collect` raise Unavailable."""

    counters: HardwareCounters | None
    shortfall: str
    """What its samples lack for want of root, if anything."""

    def collect(self) -> list[Hit]:
        """The hits since the last call. Called several times a second while the process works."""

    def rest(self) -> None:
        """Cost nothing until the next `collect`."""

    def close(self) -> None: ...


def stopped(tool: str, errors: str, remedy: str) -> Unavailable:
    """A tool that ended for a reason that we do not know, in its own first words."""
    lines = (line.removeprefix("Error:").strip() for line in errors.splitlines())
    reason = next((line for line in lines if line and not line.startswith("[")), "no reason given")
    return Unavailable("failed", f"{tool} stopped: {reason[:LONGEST_NAME]}", remedy)
