"""One long-lived `perf record | perf script` stream."""

import os
import re
import shlex
import shutil
import time
from collections import Counter
from contextlib import ExitStack, suppress
from functools import lru_cache

import psutil

from spilltop.probes.profilers.perf_setup import (
    ENVIRONMENT,
    explain_exit,
    find_perf,
    has_hidden_symbols,
)
from spilltop.probes.profilers.perf_stat import PerfStat, has_hardware_counters
from spilltop.probes.profilers.tool import LONGEST_NAME
from spilltop.probes.readings.profile import JIT, KERNEL, NO_SYMBOL, HardwareCounters, Hit
from spilltop.probes.runtime.children import Child
from spilltop.probes.runtime.unavailable import Unavailable

# For each busy thread. Odd rates do not fall into step with periodic work.
FASTEST_HZ = 49
SLOWEST_HZ = 7
BUDGET_SAMPLES_PER_S = 200
"""A process that gives twice this many is sampled more slowly."""
SILENCE_S = 10.0
"""perf has hung if no sample comes in this time, though the process computes for a tenth of it."""

_BUCKET_S = 0.2
# perf holds back its last batch until the next one, which may be an hour later.
_OLDEST_HIT_S = 5.0
_SAMPLE = re.compile(
    r"^ {0,20}(\d{1,12}\.\d{1,9}): +[0-9a-f]+ (.*?) \(([/\[].{0,4096})\)$", re.MULTILINE
)


class Perf:
    def __init__(self, pid: int) -> None:
        self.counters: HardwareCounters | None = None
        self.shortfall = "a container's symbols need root" if has_hidden_symbols(pid) else ""
        self._pid = pid
        self._perf = find_perf()
        self._hz = FASTEST_HZ
        self._silence: tuple[float, float] | None = None
        self._errors = ""
        self._stream = _Stream(self._perf, pid, self._hz)
        self._stat: PerfStat | None = None
        self._wants_counters = has_hardware_counters()

    def collect(self) -> list[Hit]:
        running = self._stream.child.running
        self._errors = (self._errors + self._stream.child.take_errors())[:4096]
        if not running:
            raise explain_exit(self._pid, self._errors)
        hits = parse_samples(self._stream.child.take_output())
        self._stream.nudge()
        self._notice_hang(hits)
        if (hz := affordable_hz(self._hz, hits)) < self._hz:
            self._stream.close()
            self._hz, self._stream = hz, _Stream(self._perf, self._pid, hz)
        if self._wants_counters:
            self._stat = self._stat or PerfStat(self._perf, self._pid)
            self.counters = self._stat.read()
        oldest_at = time.monotonic() - _OLDEST_HIT_S
        return [hit for hit in hits if hit.taken_at > oldest_at]

    def rest(self) -> None:
        self._silence = None
        if self._stat:
            self._stat.rest()

    def close(self) -> None:
        self._stream.close()
        if self._stat:
            self._stat.close()

    def _notice_hang(self, hits: list[Hit]) -> None:
        if hits:
            self._silence = None
            return
        with suppress(psutil.Error):
            now, cpu_s = time.monotonic(), psutil.Process(self._pid).cpu_times().user
            began_at, began_cpu_s = self._silence = self._silence or (now, cpu_s)
            if now - began_at > SILENCE_S and cpu_s - began_cpu_s > SILENCE_S / 10:
                raise Unavailable("stale", "perf gives no samples, though the process computes")


class _Stream:
    """perf sleeps until nudged. Waking it for each sample would poll threads x CPUs descriptors."""

    def __init__(self, perf: str, pid: int, hz: int) -> None:
        control, self._nudges = os.pipe()
        os.set_blocking(self._nudges, False)
        self._cleanup = ExitStack()
        self._cleanup.callback(os.close, self._nudges)
        try:
            command = ["/bin/sh", "-c", _pipeline(perf, pid, hz, control)]
            self.child = self._cleanup.enter_context(Child(command, ENVIRONMENT, [control]))
        except OSError:
            self.close()
            raise
        finally:
            os.close(control)

    def nudge(self) -> None:
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(self._nudges, b"ping\n")

    def close(self) -> None:
        self._cleanup.close()


def _pipeline(perf: str, pid: int, hz: int, control: int) -> str:
    # cpu-clock needs no PMU, and is one event on a hybrid CPU too.
    options = (
        "--no-buildid --no-buildid-cache --no-bpf-event --mmap-pages 4 --output - --event cpu-clock"
        f" --clockid CLOCK_MONOTONIC --freq {hz} --control fd:{control} --pid {pid}"
    )
    script = [perf, "script", "--input", "-", "--fields", "time,ip,sym,dso"]
    if shutil.which("stdbuf"):
        script = ["stdbuf", "-oL", *script]
    # The trap keeps the shell there to reap both.
    return f"trap : INT; {shlex.quote(perf)} record {options} | {shlex.join(script)}"


def parse_samples(text: str) -> list[Hit]:
    counts = Counter(
        (float(taken_at) // _BUCKET_S, _names(symbol, path))
        for taken_at, symbol, path in _SAMPLE.findall(text)
    )
    return [
        Hit(round((bucket + 0.5) * _BUCKET_S, 2), *names, count)
        for (bucket, names), count in counts.items()
    ]


def affordable_hz(hz: int, hits: list[Hit]) -> int:
    per_bucket: Counter[float] = Counter()
    for hit in hits:
        per_bucket[hit.taken_at] += hit.count
    samples_per_s = max(per_bucket.values(), default=0) / _BUCKET_S
    if samples_per_s <= 2 * BUDGET_SAMPLES_PER_S:
        return hz
    return max(SLOWEST_HZ, int(hz * BUDGET_SAMPLES_PER_S / samples_per_s) | 1)


@lru_cache(maxsize=512)
def _names(symbol: str, path: str) -> tuple[str, str]:
    symbol = NO_SYMBOL if symbol == "[unknown]" else symbol.replace("(anonymous namespace)::", "")
    if path.startswith(("[kernel", "/usr/lib/debug/boot/vmlinux")):
        library = KERNEL
    elif re.fullmatch(r"/tmp/perf-\d+\.map|\[JIT\].*|//anon", path):
        library = JIT
    else:
        library = re.sub(r"(\.so[.\d]*)?( \(deleted\))?$", "", path.rpartition("/")[2], count=1)
    return symbol[:LONGEST_NAME], library[:LONGEST_NAME]
