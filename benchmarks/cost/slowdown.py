"""The server's decode speed with and without the monitor.

A machine's speed drifts by far more than the effect, so twin servers take turns every second: one
watched, and one alone, with the monitor frozen meanwhile. Halfway they swap roles.
"""

import math
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from benchmarks.cost.results import Result, Target, table
from benchmarks.cost.rig import CORES, ONE_CORE_SPARE, Rig, spilltop
from tests.support.llama_server import LlamaServer

PAIRS = {ONE_CORE_SPARE: 60, CORES: 24}
"""By the server's number of threads."""
RUN_S = 1.0  # one of the monitor's ticks
ATTACHING_S = 4.0
MOST_LOSS_PERCENT = 1.0
_TOKENS_PER_REQUEST = 16


def measure(rig: Rig, length: float) -> Result:
    rows, targets = [], []
    for threads, count in PAIRS.items():
        model, half = rig.models.dense, max(round(count * length / 2), 2)
        with rig.server(model, threads) as one, rig.server(model, threads) as other:
            pairs = [*_pairs(rig, one, other, half), *_pairs(rig, other, one, half)]
        losses = [100 * math.log(alone / watched) for alone, watched in pairs]
        loss, error = statistics.mean(losses), 2 * statistics.stdev(losses) / math.sqrt(len(losses))
        measured = f"{-loss:+.1f}% ± {error:.1f}%"
        name = "A core spare" if threads < CORES else "Every core busy"
        rows.append((name, *map(_spread, zip(*pairs, strict=True)), measured, len(pairs)))
        if threads < CORES:
            met = loss <= MOST_LOSS_PERCENT if abs(loss - MOST_LOSS_PERCENT) > error else None
            wanted = f"within {MOST_LOSS_PERCENT:g}%"
            targets.append(Target("Decode speed, a core spare", wanted, measured, met))
    return Result(table(("Decode, tok/s", "Alone", "Watched", "Change", "Pairs"), rows), targets)


def _pairs(
    rig: Rig, alone: LlamaServer, watched: LlamaServer, count: int
) -> Iterator[tuple[float, float]]:
    rig.show_gpus([watched], busy=True)
    _speed(alone, RUN_S)
    # Under a shell, since tmux wakes a pane's own process if it stops.
    with rig.pane(["sh", "-c", '"$@"; exit', "sh", *spilltop(watched.pid)]) as pane:
        _speed(watched, ATTACHING_S)
        for _ in range(count):
            with _frozen(psutil.Process(pane.pid).children(recursive=True)):
                speed_alone = _speed(alone, RUN_S)
            yield speed_alone, _speed(watched, RUN_S)
        pane.wait_for("hotspots · perf", timeout_s=0)  # or the run would prove nothing


@contextmanager
def _frozen(processes: list[psutil.Process]) -> Iterator[None]:
    try:
        for process in processes:
            process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def _speed(server: LlamaServer, duration_s: float) -> float:
    """Tokens a second, by the server's own timings."""
    end_at, timings = time.monotonic() + duration_s, []
    while time.monotonic() < end_at:
        timings.append(server.complete(1, _TOKENS_PER_REQUEST))
    return 1000 * sum(t["predicted_n"] for t in timings) / sum(t["predicted_ms"] for t in timings)


def _spread(speeds: tuple[float, ...]) -> str:
    return f"{statistics.mean(speeds):.1f} ({min(speeds):.1f} to {max(speeds):.1f})"
