"""The live screen on ever larger rigs, with every slot of every server at work."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import NamedTuple

from benchmarks.cost.meter import Cost, costs
from benchmarks.cost.results import Result, Target, table
from benchmarks.cost.rig import Rig, spilltop
from spilltop.probes.readings.sample import Sample
from spilltop.probes.saved.recording import read_recording
from tests.support.llama_server import wait_for
from tests.support.load import working


class Size(NamedTuple):
    gpus: int
    servers: int
    processes: int


SIZES = (Size(1, 1, 500), Size(4, 5, 2500), Size(8, 10, 5000))
SLOTS_EACH = 7
HTTP_THREADS_EACH = 23  # which brings a server to 26 threads
WARM_UP_S = 7
MEASURED_S = 12
LONGEST_TICK_S = 1.25
MOST_MIB = 160


class Run(NamedTuple):
    size: Size
    cost: Cost
    samples: list[Sample]

    @property
    def longest_tick_s(self) -> float:
        return max(new.taken_at - old.taken_at for old, new in pairwise(self.samples))


def measure(rig: Rig, length: float) -> Result:
    runs = [_run(rig, size, max(MEASURED_S * length, 3)) for size in SIZES]
    small, large = runs[0], runs[-1]
    work = large.size.servers / small.size.servers
    growth = large.cost.cpu_percent / small.cost.cpu_percent
    counts = ("GPUs", "Servers", "Slots", "Threads", "Processes")
    details = table((*counts, "CPU", "RSS", "Children's RSS", "Longest tick"), map(_row, runs))
    tick = f"longest tick {large.longest_tick_s:.2f} s"
    held_mib = large.cost.rss_mib + large.cost.children_rss_mib
    subject = f"{work:g} times the size"
    return Result(
        details,
        [
            Target(
                subject,
                f"{MOST_MIB} MiB, children included",
                f"{held_mib:.0f} MiB",
                held_mib <= MOST_MIB,
            ),
            Target(subject, "holds 1 Hz", tick, large.longest_tick_s <= LONGEST_TICK_S),
            Target(
                subject, f"at most {work:g} times the CPU", f"{growth:.1f} times", growth <= work
            ),
        ],
    )


def _run(rig: Rig, size: Size, duration_s: float) -> Run:
    recording = rig.folder / f"{size.servers}-servers.jsonl.gz"
    flags = ("--parallel", SLOTS_EACH, "--threads-http", HTTP_THREADS_EACH)
    with ExitStack() as stack:
        stack.enter_context(_idle_processes(size.processes))
        servers = [
            stack.enter_context(rig.server(rig.models.tiny, 1, *flags)) for _ in range(size.servers)
        ]
        rig.show_gpus(servers, size.gpus, busy=True)
        for server in servers:
            stack.enter_context(working(server, SLOTS_EACH, predict=100))
        with rig.pane(spilltop(os.getpid(), "--record", recording)) as pane:
            time.sleep(WARM_UP_S)
            began_at = time.monotonic()
            cost = costs({"spilltop": pane}, duration_s)["spilltop"]
            pane.press("q")
            wait_for(lambda: pane.ask("pane_dead") == "1", "the recording to end", 10)
    return Run(size, cost, [s for s in read_recording(recording) if s.taken_at >= began_at - 1])


def _row(run: Run) -> tuple[object, ...]:
    """The rig as the monitor saw it, so that what it overlooked is not counted."""
    last = run.samples[-1]
    return (
        len(last.survey.gpus),
        len(last.servers),
        sum(server.api.props.slots or 0 for server in last.servers if server.api),
        sum(len(server.process.threads) for server in last.servers if server.process),
        run.size.processes,
        f"{run.cost.cpu_percent:.1f}%",
        f"{run.cost.rss_mib:.0f} MiB",
        f"{run.cost.children_rss_mib:.0f} MiB",
        f"{run.longest_tick_s:.2f} s",
    )


@contextmanager
def _idle_processes(count: int) -> Iterator[None]:
    """Each waits on a pipe, and so ends when we do, however that comes."""
    cat, (reader, writer), pids = shutil.which("cat") or "cat", os.pipe(), []
    try:
        for _ in range(count):
            actions = [(os.POSIX_SPAWN_DUP2, reader, 0)]
            pids.append(os.posix_spawn(cat, ["cat"], {}, file_actions=actions))
        yield
    finally:
        os.close(reader)
        os.close(writer)
        for pid in pids:
            os.waitpid(pid, 0)
