"""Decides, from outside, when a server is worth asking.

Asking an idle llama-server logs a line, restarts its sleep timer and wakes a sleeping model.
"""

import time

from spilltop.probes.system.process import read_stat

# Two clock ticks between checks. A health check or one of our own polls costs far less.
STIRRING_CPU_S = 0.015
STIRRING_MAJOR_FAULTS = 3
LONGEST_BACKOFF_S = 8.0


class Gate:
    def __init__(self, pid: int | None) -> None:
        self.gpu_busy = False
        """Set from outside: a server that sleeps while its GPU works uses no CPU."""
        self._pid = pid
        self._backoff_s = 0.0
        self._closed_until = 0.0
        self._last = read_stat(pid) if pid else None

    def stirs(self) -> bool:
        """Whether the process has worked since the last call."""
        before, self._last = self._last, read_stat(self._pid) if self._pid else None
        if before is None or self._last is None:
            return False
        faults = (self._last.major_faults or 0) - (before.major_faults or 0)
        stirring = (
            self._last.cpu_s - before.cpu_s >= STIRRING_CPU_S
            or faults >= STIRRING_MAJOR_FAULTS
            or self.gpu_busy
        )
        if not stirring:
            self._backoff_s = self._closed_until = 0.0
        return stirring and time.monotonic() >= self._closed_until

    def settle(self) -> None:
        """What it has done so far is accounted for, and is no sign of a request."""
        self._last = read_stat(self._pid) if self._pid else None

    def found_idle(self) -> None:
        """If it stays busy with something that is no request, ask ever more rarely."""
        self._closed_until = time.monotonic() + self._backoff_s
        self._backoff_s = min(2 * self._backoff_s or 0.25, LONGEST_BACKOFF_S)
        self.settle()

    def found_work(self) -> None:
        self._backoff_s = self._closed_until = 0.0
