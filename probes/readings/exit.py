"""How a server's process ended."""

from msgspec import Struct

from spilltop.probes.readings.log import Log


class Exit(Struct, frozen=True):
    """It is in every Sample from the first without the server, until it is no longer pending."""

    pid: int
    pending: bool = False
    """A large process takes seconds to go, and its status comes only then."""
    code: int | None = None
    signal: str | None = None
    """By name: SIGSEGV. Both are None where the kernel does not tell."""
    log: Log | None = None
    """What the log has added since the server's last Sample, and its last words."""
