"""The server's decode speed with and without the monitor.

A machine's speed wanders by far more than the effect, even within a second. So twin servers race
through the same answer in very short turns, one of them watched. The monitor does each second's
work within that one's half of the second, so the result overstates its cost.
"""

import math
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from signal import SIGCONT, SIGSTOP
from typing import NamedTuple

from benchmarks.cost import turns
from benchmarks.cost.results import Result, Target, table
from benchmarks.cost.rig import CORES, ONE_CORE_SPARE, Rig
from tests.support.llama_server import LlamaServer
from tests.support.load import working


class Setting(NamedTuple):
    name: str
    threads: int
    most_loss_percent: float | None
    """None for the control, which nothing watches."""


SETTINGS = (
    Setting("A core spare", ONE_CORE_SPARE, 0),
    Setting("Every core busy", CORES, 1.5),
    Setting("Control: no monitor", ONE_CORE_SPARE, None),
)
HEATS = 8
"""Each has new twins, as a process's luck with its memory pages lasts as long as it does."""
RACE_S = 10
"""As long as from one of the profiler's spells to the next."""
RACES_A_HEAT = 2
ATTACHING_S = 3.0
_STUDENTS_T = 2.36  # for 95% confidence over eight heats


def measure(rig: Rig, length: float) -> Result:
    rows, targets = [], []
    races = max(round(RACES_A_HEAT * length), 1)
    for setting in SETTINGS:
        heats = [list(_heat(rig, setting, races)) for _ in range(HEATS)]
        losses = [statistics.mean(100 * math.log(a / w) for w, a in heat) for heat in heats]
        loss = statistics.mean(losses)
        error = _STUDENTS_T * statistics.stdev(losses) / math.sqrt(HEATS)
        measured = f"{-loss:+.1f}% ± {error:.1f}%"
        watched, alone = zip(*(race for heat in heats for race in heat), strict=True)
        rows.append((setting.name, _spread(alone), _spread(watched), measured, len(alone)))
        if (most := setting.most_loss_percent) is not None:
            met = loss <= most if abs(loss - most) > error else None
            wanted = f"within {most:g}%" if most else "within noise"
            targets.append(Target(f"Decode speed, {setting.name.lower()}", wanted, measured, met))
    return Result(table(("Decode, tok/s", "Alone", "Watched", "Change", "Races"), rows), targets)


def _heat(rig: Rig, setting: Setting, races: int) -> Iterator[list[float]]:
    """For each race, the speeds of the watched server and of its twin."""
    with ExitStack() as stack:
        twins = [stack.enter_context(rig.server(rig.models.dense, setting.threads)) for _ in "ab"]
        speed = twins[0].complete(1, 64)["predicted_per_second"]
        tokens, monitor = min(round(speed * RACE_S / 3), 3000), None  # it slows with depth
        if setting.most_loss_percent is not None:
            rig.show_gpus(twins[:1], busy=True)
            command = [sys.executable, "-m", turns.__name__, "--pid", twins[0].pid]
            monitor = stack.enter_context(rig.pane(command))
            with working(twins[0], predict=tokens // 4):
                monitor.wait_for("hotspots · perf")
                time.sleep(ATTACHING_S)
        _race(twins, tokens // 8)  # which warms both alike
        for _ in range(races):
            yield _race(twins, tokens)
        if monitor:
            monitor.wait_for("hotspots · perf", timeout_s=0)  # or this proved nothing


def _race(twins: Sequence[LlamaServer], tokens: int) -> list[float]:
    """Each one's tokens a second of its own turns. Between turns it is stopped."""
    spent_s = [0.0, 0.0]
    with ThreadPoolExecutor(len(twins)) as pool:
        try:
            for server in twins:
                server.process.send_signal(SIGSTOP)
            answers = [pool.submit(server.complete, 1, tokens) for server in twins]
            while not all(answer.done() for answer in answers):
                place, left_s = turns.current()
                if answers[place].done():
                    time.sleep(left_s)
                    continue
                began_at = time.monotonic()
                twins[place].process.send_signal(SIGCONT)
                wait([answers[place]], left_s)
                twins[place].process.send_signal(SIGSTOP)
                spent_s[place] += time.monotonic() - began_at
        finally:
            for server in twins:
                server.process.send_signal(SIGCONT)
    return [answer.result()["predicted_n"] / s for answer, s in zip(answers, spent_s, strict=True)]


def _spread(speeds: Sequence[float]) -> str:
    return f"{statistics.mean(speeds):.1f} ({min(speeds):.1f} to {max(speeds):.1f})"
