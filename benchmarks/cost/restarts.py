"""What the probes keep of servers that have come and gone."""

import os
import time
from typing import NamedTuple

import psutil

from benchmarks.cost.meter import rss_mib
from benchmarks.cost.results import Result, Target, table
from benchmarks.cost.rig import Rig
from tests.support.load import working
from tests.support.programs import SPILLTOP
from tests.support.tmux import Pane

RESTARTS = 40  # for each half: the first fills the list of past runs
WORKING_S = 2.5
SETTLING_S = 3.0
LONGEST_REST_S = 120.0
MOST_GROWTH_MIB = 1.0


class Held(NamedTuple):
    rss_mib: float
    threads: int
    descriptors: int
    children: int


def measure(rig: Rig, length: float) -> Result:
    count = max(round(RESTARTS * length), 1)
    # Without the screen, whose hour of history would still be filling.
    with rig.pane([*SPILLTOP, "watch", "--pid", os.getpid(), "--interval", 0.1]) as pane:
        half, end = (_after_restarts(rig, pane, count) for _ in range(2))
    growth_mib = end.rss_mib - half.rss_mib
    left_open = sum(end[1:]) - sum(half[1:])
    target = Target(
        f"{count} more restarts of the server",
        "nothing kept",
        f"{growth_mib:+.1f} MiB; {left_open:+} threads, descriptors and children",
        growth_mib <= MOST_GROWTH_MIB and left_open <= 0,
    )
    rows = [
        (n * count, f"{held.rss_mib:.1f} MiB", *held[1:]) for n, held in enumerate((half, end), 1)
    ]
    return Result(table(("Restarts", "RSS", "Threads", "Descriptors", "Children"), rows), [target])


def _after_restarts(rig: Rig, pane: Pane, count: int) -> Held:
    for _ in range(count):
        with rig.server(rig.models.tiny, 1) as server, working(server, predict=200):
            rig.show_gpus([server], busy=True)
            pane.wait_for(f"{server.pid} decode")
            time.sleep(WORKING_S)
    monitor = psutil.Process(pane.pid)
    # So many starts put perf over its budget, and it is let go only after its rest.
    psutil.wait_procs(monitor.children(), LONGEST_REST_S)
    time.sleep(SETTLING_S)
    # A /proc file may be open for the moment.
    descriptors = min(monitor.num_fds() for _ in range(1000))
    return Held(rss_mib(monitor), monitor.num_threads(), descriptors, len(monitor.children()))
