"""What the program in a pane costs, with every process that it has started."""

import shlex
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from spilltop.diagnosis.text import MIB
from tests.support.tmux import Pane


class Cost(NamedTuple):
    cpu_percent: float
    """Of one core, children included."""
    rss_mib: float
    children: int
    children_rss_mib: float
    output_bytes_per_s: float


def costs(panes: Mapping[str, Pane], duration_s: float) -> dict[str, Cost]:
    """Over the same stretch of time."""
    with tempfile.TemporaryDirectory() as folder:
        meters = {name: _Meter(pane, Path(folder, name)) for name, pane in panes.items()}
        time.sleep(duration_s)
        return {name: meter.stop() for name, meter in meters.items()}


class _Meter:
    def __init__(self, pane: Pane, output: Path) -> None:
        self._pane, self._output = pane, output
        self._process = psutil.Process(pane.pid)
        pane.run("pipe-pane", f"cat > {shlex.quote(str(output))}")
        self._began_cpu_s, self._began_at = _family_cpu_s(self._process), time.monotonic()

    def stop(self) -> Cost:
        assert self._pane.ask("pane_dead") == "0", self._pane.text()
        cpu_s = _family_cpu_s(self._process) - self._began_cpu_s
        span_s = time.monotonic() - self._began_at
        self._pane.run("pipe-pane")
        children = self._process.children(recursive=True)
        return Cost(
            cpu_percent=100 * cpu_s / span_s,
            rss_mib=rss_mib(self._process),
            children=len(children),
            children_rss_mib=sum(map(rss_mib, children)),
            output_bytes_per_s=self._output.stat().st_size / span_s,
        )


def rss_mib(process: psutil.Process) -> float:
    with suppress(psutil.NoSuchProcess):
        return process.memory_info().rss / MIB
    return 0


def _family_cpu_s(head: psutil.Process) -> float:
    """The time of a child that has exited passes to the process that waited for it."""
    total_s = 0.0
    for process in (head, *head.children(recursive=True)):
        with suppress(psutil.NoSuchProcess, OSError):
            times = process.cpu_times()
            # /proc counts in steps of 10 ms. This is the id of the process's exact clock.
            own_s = time.clock_gettime(~process.pid << 3 | 2)
            total_s += own_s + times.children_user + times.children_system
    return total_s
