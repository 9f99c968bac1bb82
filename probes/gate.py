"""Decides, from outside, when a server is worth asking.

Asking an idle llama-server logs a line, restarts its sleep timer and wakes a sleeping model.
"""

import time
from typing import NamedTuple

from spilltop.probes.files import read_text, to_int
from spilltop.probes.system.process import read_cpu_s, read_stat

# An idle server that keeps a connection open uses under 1% of a CPU.
STIRRING_CPUS = 0.04
STIRRING_MAJOR_FAULTS = 3
# A server that hands its batch to a GPU and sleeps shows only this: its main thread, which takes
# microseconds to check its sleep timer, has taken a request in.
INTAKE_S = 0.0004
LONGEST_BACKOFF_S = 8.0


class _Reading(NamedTuple):
    at: float
    cpu_s: float
    major_faults: int
    main_thread_s: float


class Gate:
    def __init__(self, pid: int | None, *, is_python: bool = False) -> None:
        self.gpu_busy = False
        """Set from outside: a server that sleeps while its GPU works uses no CPU."""
        self._pid = pid
        self._is_python = is_python  # whose main thread, an event loop, is never still
        self._backoff_s = 0.0
        self._closed_until = 0.0
        self._last = self._read()

    def stirs(self) -> bool:
        """Whether the process has worked since the last call."""
        before, now = self._last, self._read()
        self._last = now
        if before is None or now is None:
            return False
        stirring = (
            now.cpu_s - before.cpu_s >= STIRRING_CPUS * (now.at - before.at)
            or now.major_faults - before.major_faults >= STIRRING_MAJOR_FAULTS
            or now.main_thread_s - before.main_thread_s >= INTAKE_S
            or self.gpu_busy
        )
        if not stirring:
            self._backoff_s = self._closed_until = 0.0
        return stirring and now.at >= self._closed_until

    def settle(self) -> None:
        """What it has done so far is accounted for, and is no sign of a request."""
        self._last = self._read()

    def found_idle(self) -> None:
        """If it stays busy with something that is no request, ask ever more rarely."""
        self._closed_until = time.monotonic() + self._backoff_s
        self._backoff_s = min(2 * self._backoff_s or 0.25, LONGEST_BACKOFF_S)
        self.settle()

    def found_work(self) -> None:
        self._backoff_s = self._closed_until = 0.0

    def _read(self) -> _Reading | None:
        stat = read_stat(self._pid) if self._pid else None
        if self._pid is None or stat is None:
            return None
        schedule = "" if self._is_python else read_text(f"/proc/{self._pid}/schedstat")
        return _Reading(
            at=time.monotonic(),
            cpu_s=read_cpu_s(self._pid) or stat.cpu_s,
            major_faults=stat.major_faults or 0,
            main_thread_s=(to_int(schedule.partition(" ")[0]) or 0) / 1e9,
        )
