"""Where a process spends its CPU time."""

from typing import Literal

from msgspec import Struct

ToolName = Literal["perf", "py-spy"]

NO_SYMBOL = "(no symbol)"
KERNEL = "[kernel]"
JIT = "[jit]"


class Hit(Struct, frozen=True, array_like=True, gc=False):
    """Samples that fell in one symbol at about one time."""

    taken_at: float
    symbol: str
    library: str
    count: int = 1


class HardwareCounters(Struct, frozen=True):
    cycles: int | None = None
    instructions: int | None = None
    backend_stall_cycles: int | None = None
    branches: int | None = None
    branch_misses: int | None = None


class Profile(Struct, frozen=True):
    tool: ToolName
    hits: tuple[Hit, ...] = ()
    """Those that arrived since the previous Sample."""
    counters: HardwareCounters | None = None
