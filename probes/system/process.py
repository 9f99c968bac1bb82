"""One process's counters. None of these files waits on the process's memory, as `maps` does."""

import time
from typing import NamedTuple

import psutil

from spilltop.probes.readings.system import Process, Thread
from spilltop.probes.runtime.files import list_names, read_counters, read_text, to_int
from spilltop.probes.system.cores import read_cores
from spilltop.probes.system.units import TICKS_PER_S

_FIELDS_NEEDED = 20


class Stat(NamedTuple):
    name: str
    state: str
    cpu_s: float
    started_at: float
    parent_pid: int = 0
    minor_faults: int | None = None
    major_faults: int | None = None


def read_stat(pid: int, root: str = "") -> Stat | None:
    """None once the process has gone."""
    if not root and not psutil.LINUX:
        return _stat_without_proc(pid)
    return parse_stat(read_text(f"{root}/proc/{pid}/stat"))


def read_cpu_s(pid: int) -> float | None:
    """Exact, where /proc counts in steps of 10 ms, and far cheaper. None once it has gone."""
    try:  # Linux's id of a process's CPU clock, as clock_getcpuclockid(3) makes it
        return time.clock_gettime(~pid << 3 | 2)
    except OSError:
        stat = read_stat(pid)
        return stat.cpu_s if stat else None


def parse_stat(text: str) -> Stat | None:
    head, _, tail = text.rpartition(") ")  # the name may hold spaces and brackets
    fields = tail.split(maxsplit=_FIELDS_NEEDED)
    if len(fields) < _FIELDS_NEEDED or fields[0] in "ZX":
        return None
    numbers = [to_int(fields[index]) for index in (1, 7, 9, 11, 12, 19)]
    if None in numbers:
        return None
    parent, minor, major, user, system, start = (number or 0 for number in numbers)
    name, cpu_s = head.partition("(")[2], (user + system) / TICKS_PER_S
    return Stat(name, fields[0], cpu_s, start / TICKS_PER_S, parent, minor, major)


class ProcessProbe:
    def __init__(self, pid: int, started_at: float, root: str = "") -> None:
        self._pid, self._started_at, self._root = pid, started_at, root
        self._folder = f"{root}/proc/{pid}"
        self._latest: Process | None = None

    def read(self) -> Process | None:
        """None once the process has gone, even if another has taken its pid."""
        stat = read_stat(self._pid, self._root)
        if stat is None or stat.started_at != self._started_at:
            return None
        memory = read_counters(f"{self._folder}/status", "RssAnon", "RssFile", "VmSwap")
        io = read_counters(f"{self._folder}/io", "read_bytes", "syscw")
        if self._latest and self._latest.cpu_s == stat.cpu_s:  # idle, so no thread has run
            threads, cores = self._latest.threads, self._latest.cores
        else:
            threads, cores = self._read_threads(), read_cores(self._pid, self._root)
        self._latest = Process(
            cpu_s=stat.cpu_s,
            stopped=stat.state == "T",
            minor_faults=stat.minor_faults,
            major_faults=stat.major_faults,
            disk_read_bytes=io.get("read_bytes"),
            write_calls=io.get("syscw"),
            anonymous_bytes=memory.get("RssAnon"),
            file_bytes=memory.get("RssFile"),
            swapped_bytes=memory.get("VmSwap"),
            threads=threads,
            cores=cores,
        )
        return self._latest

    def _read_threads(self) -> tuple[Thread, ...]:
        names = {t.tid: t.name for t in self._latest.threads} if self._latest else {}
        threads = []
        for tid in map(int, filter(str.isdecimal, list_names(f"{self._folder}/task") or ())):
            task = f"{self._folder}/task/{tid}"
            times = [to_int(word) for word in read_text(f"{task}/schedstat").split()[:2]]
            if len(times) == 2 and None not in times:
                name = names.get(tid) or read_text(f"{task}/comm").strip()
                running_s, waiting_s = (round((ns or 0) / 1e9, 3) for ns in times)
                threads.append(Thread(tid, name, running_s, waiting_s))
            elif stat := parse_stat(read_text(f"{task}/stat")):  # a kernel with no schedstat
                threads.append(Thread(tid, stat.name, stat.cpu_s))
        return tuple(threads)


def _stat_without_proc(pid: int) -> Stat | None:
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            status, times = process.status(), process.cpu_times()
            state = "T" if status == psutil.STATUS_STOPPED else "S"
            cpu_s = times.user + times.system
            stat = Stat(process.name(), state, cpu_s, process.create_time(), process.ppid())
    except psutil.Error:
        return None
    return None if status == psutil.STATUS_ZOMBIE else stat
