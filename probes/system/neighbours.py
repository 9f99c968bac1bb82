"""Who else is busy on the CPU. It reads every process, so it runs only when that matters."""

import time

import psutil

from spilltop.probes.readings.system import Neighbour
from spilltop.probes.system.cores import read_affinity
from spilltop.probes.system.process import read_cpu_s, read_stat

BUSY_CPUS = 0.05
LISTED = 16
_FIRST_LOOK_S = 0.3


class NeighbourSurvey:
    def __init__(self) -> None:
        self.wanted = False
        self._earlier: tuple[float, dict[int, float]] | None = None

    def read(self) -> tuple[Neighbour, ...] | None:
        if not self.wanted:
            self._earlier = None
            return None
        if self._earlier is None:
            self._earlier = _snapshot()
            time.sleep(_FIRST_LOOK_S)
        (then, before), (now, after) = self._earlier, _snapshot()
        self._earlier = (now, after)
        # A process that has started since then, as a compiler does, spent all its time since.
        used = {pid: (cpu_s - before.get(pid, 0)) / (now - then) for pid, cpu_s in after.items()}
        busiest = sorted(used, key=used.__getitem__, reverse=True)[:LISTED]
        return tuple(
            Neighbour(pid, stat.name, round(used[pid], 2), read_affinity(pid) or None)
            for pid in busiest
            if used[pid] >= BUSY_CPUS and (stat := read_stat(pid))
        )


def _snapshot() -> tuple[float, dict[int, float]]:
    return time.monotonic(), {pid: cpu_s for pid in psutil.pids() if (cpu_s := read_cpu_s(pid))}
