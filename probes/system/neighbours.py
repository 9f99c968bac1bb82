"""Who else is busy on the CPU. It reads every process, so it runs only when that matters."""

import time

import psutil

from spilltop.probes.readings.system import Neighbour
from spilltop.probes.system.cores import read_affinity
from spilltop.probes.system.process import Stat, read_stat

BUSY_CPUS = 0.05
LISTED = 16
_FIRST_LOOK_S = 0.3


class NeighbourSurvey:
    def __init__(self) -> None:
        self.wanted = False
        self._earlier: tuple[float, dict[int, Stat]] | None = None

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
        used = {
            pid: (stat.cpu_s - (before[pid].cpu_s if pid in before else 0)) / (now - then)
            for pid, stat in after.items()
        }
        busiest = sorted(used, key=used.__getitem__, reverse=True)[:LISTED]
        return tuple(
            Neighbour(pid, after[pid].name, round(used[pid], 2), read_affinity(pid) or None)
            for pid in busiest
            if used[pid] >= BUSY_CPUS
        )


def _snapshot() -> tuple[float, dict[int, Stat]]:
    return time.monotonic(), {pid: stat for pid in psutil.pids() if (stat := read_stat(pid))}
