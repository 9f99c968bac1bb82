"""The server's decode speed with and without the monitor, from pairs of runs in turn."""

import math
import statistics
import time

from benchmarks.cost.results import Result, Target, table
from benchmarks.cost.rig import CORES, ONE_CORE_SPARE, Rig, spilltop
from tests.support.llama_server import LlamaServer

PAIRS = {ONE_CORE_SPARE: 12, CORES: 6}
"""By the server's number of threads."""
RUN_S = 2.0  # a whole number of the monitor's ticks
ATTACHING_S = 2.5
MOST_LOSS_PERCENT = 1.0
_TOKENS_PER_REQUEST = 32


def measure(rig: Rig, length: float) -> Result:
    rows, targets = [], []
    for threads, count in PAIRS.items():
        with rig.server(rig.models.dense, threads) as server:
            rig.show_gpus([server], busy=True)
            _speed(server, RUN_S)
            pairs = [_pair(rig, server, n % 2 == 0) for n in range(max(round(count * length), 2))]
        losses = [100 * (1 - watched / alone) for alone, watched in pairs]
        loss, error = statistics.mean(losses), 2 * statistics.stdev(losses) / math.sqrt(len(losses))
        measured = f"{-loss:+.1f}% ± {error:.1f}%"
        name = "A core spare" if threads < CORES else "Every core busy"
        rows.append((name, *map(_spread, zip(*pairs, strict=True)), measured, len(pairs)))
        if threads < CORES:
            met = loss <= MOST_LOSS_PERCENT if abs(loss - MOST_LOSS_PERCENT) > error else None
            wanted = f"within {MOST_LOSS_PERCENT:g}%"
            targets.append(Target("Decode speed, a core spare", wanted, measured, met))
    return Result(table(("Decode, tok/s", "Alone", "Watched", "Change", "Pairs"), rows), targets)


def _pair(rig: Rig, server: LlamaServer, alone_first: bool) -> tuple[float, float]:
    """Taking turns to go first cancels a drift in the machine's speed."""
    if alone_first:
        return _speed(server, RUN_S), _watched_speed(rig, server)
    watched = _watched_speed(rig, server)
    _speed(server, 0.3)  # while the monitor and perf exit
    return _speed(server, RUN_S), watched


def _watched_speed(rig: Rig, server: LlamaServer) -> float:
    with rig.pane(spilltop(server.pid)) as pane:
        _speed(server, ATTACHING_S)
        speed = _speed(server, RUN_S)
        pane.wait_for("hotspots · perf", timeout_s=0)  # or the run would prove nothing
    return speed


def _speed(server: LlamaServer, duration_s: float) -> float:
    """Tokens a second, by the server's own timings."""
    end_at, timings = time.monotonic() + duration_s, []
    while time.monotonic() < end_at:
        timings.append(server.complete(1, _TOKENS_PER_REQUEST))
    return 1000 * sum(t["predicted_n"] for t in timings) / sum(t["predicted_ms"] for t in timings)


def _spread(speeds: tuple[float, ...]) -> str:
    return f"{statistics.mean(speeds):.1f} ({min(speeds):.1f} to {max(speeds):.1f})"
