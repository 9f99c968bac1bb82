"""The time and memory that `replay --markdown` takes for very long logs."""

import random
import subprocess
import sys
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path

from benchmarks.cost.results import Result, Target, table
from benchmarks.cost.rig import Rig
from spilltop.probes.runtime.files import read_counters

SIZES_MB = (100, 1000)
MOST_S = 15
MOST_GROWTH_MIB = 10


def _server_log() -> Iterator[str]:
    """Simulated: short chats and nothing else, so that no line can be passed over as noise."""
    draw = random.Random(1).randrange
    yield "load_tensors: offloaded 33/33 layers to GPU\n"
    for task in count(step=1000):
        prompt, reply, at = draw(50, 900), draw(50, 400), f"id  0 | task {task % 10**9} |"
        held = prompt + reply - 1
        yield (
            f"slot launch_slot_: {at} processing task, is_child = 0\n"
            f"slot print_timing: {at} prompt eval time = {prompt / 2:.2f} ms / {prompt} tokens\n"
            f"slot print_timing: {at}        eval time = {reply * 20:.2f} ms / {reply} tokens\n"
            f"slot      release: {at} stop processing: n_tokens = {held}, truncated = 0\n"
            "srv  update_slots: all slots are idle\n"
        )


def _dmon_log() -> Iterator[str]:
    """Simulated: a card that works for five minutes in ten."""
    draw = random.Random(1).randrange
    yield "#Date Time gpu pwr gtemp sm mem mclk pclk pviol tviol fb rxpci txpci\n"
    for second in count():
        busy, now = second // 300 % 2, datetime(2026, 1, 1) + timedelta(seconds=second)
        meters = [0, 30 + 280 * busy, 65, draw(90, 100) * busy, draw(60, 80) * busy, 9501]
        meters += [210 + 1600 * busy, 0, 0, 20000, draw(90), draw(40)]
        yield f"{now:%Y%m%d %H:%M:%S}{''.join(f'{meter:7}' for meter in meters)}\n"


def _replay(path: Path) -> tuple[float, float]:
    """Seconds, and the peak of its memory in MiB."""
    began = time.monotonic()
    command = [sys.executable, "-m", "spilltop", "replay", "--markdown", str(path)]
    peak_bytes = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:  # getrusage would give our own peak, from before the exec
            status = read_counters(f"/proc/{process.pid}/status", "VmHWM")
            peak_bytes = status.get("VmHWM", peak_bytes)
            time.sleep(0.02)
    assert process.returncode == 0, command
    return time.monotonic() - began, peak_bytes / 2**20


def measure(rig: Rig, length: float) -> Result:
    rows, targets, path = [], [], rig.folder / "big.log"
    sizes_mb = [round(size * length) for size in SIZES_MB]
    for name, lines in (("llama-server log", _server_log()), ("dmon log", _dmon_log())):
        costs, written = [], 0
        with path.open("w") as file:
            for size_mb in sizes_mb:
                while written < size_mb * 10**6:
                    written += file.write(next(lines))
                file.flush()
                costs.append(_replay(path))
                rows.append(
                    (name, f"{size_mb} MB", f"{costs[-1][0]:.1f} s", f"{costs[-1][1]:.0f} MiB")
                )
        (seconds, small_mib), (_, large_mib) = costs
        growth_mib = large_mib - small_mib
        subject = f"Report on a {name} of {sizes_mb[0]} MB"
        targets += [
            Target(subject, f"{MOST_S} s", f"{seconds:.1f} s", seconds <= MOST_S),
            Target(
                "Its memory at ten times that",
                "flat",
                f"{growth_mib:+.0f} MiB",
                growth_mib <= MOST_GROWTH_MIB,
            ),
        ]
    path.unlink()
    return Result(table(("File", "Size", "Time", "Peak RSS"), rows), targets)
