"""A program that times reads of RAM: `read_loop.py BYTES CPU...`.

It prints the bytes a second of one thread and of a thread on each CPU, or fails if it did not have
the CPUs to itself. It imports nothing of spilltop, so as to start at once.
"""

import ctypes
import mmap
import os
import sys
import threading
import time
from contextlib import suppress

ROUNDS = 3
ROUND_S = 0.025
LEAST_CPU_SHARE = 0.9

# The C library scans with vector instructions, and ctypes releases the GIL meanwhile.
_memchr = ctypes.CDLL(None).memchr
_memchr.argtypes = (ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t)


def measure(size_bytes: int, cpus: list[int]) -> tuple[float, float]:
    """Either is 0 if every round of it was disturbed."""
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # Huge pages fill several times faster, where the kernel has them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    start, part_bytes = ctypes.addressof(ctypes.c_char.from_buffer(memory)), size_bytes // len(cpus)
    parts = [start + index * part_bytes for index in range(len(cpus))]
    rounds: list[list[float]] = [[] for _ in range(ROUNDS)]
    together = threading.Barrier(len(cpus))

    def read_part(cpu: int, part: int) -> None:
        os.sched_setaffinity(0, {cpu})
        ctypes.memset(part, 1, part_bytes)  # The pages come from this CPU's own NUMA node.
        for rates in rounds:
            together.wait()
            rates.append(_read_rate(part, part_bytes))

    threads = [threading.Thread(target=read_part, args=p) for p in zip(cpus, parts, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    os.sched_setaffinity(0, cpus[:1])
    alone = max(_read_rate(start, size_bytes) for _ in range(ROUNDS))
    return alone, max(sum(rates) if all(rates) else 0 for rates in rounds)


def _read_rate(address: int, size_bytes: int) -> float:
    began_at, began_cpu_s, read_bytes = time.monotonic(), time.thread_time(), 0
    while (elapsed_s := time.monotonic() - began_at) < ROUND_S:
        _memchr(address, 0, size_bytes)
        read_bytes += size_bytes
    undisturbed = time.thread_time() - began_cpu_s >= LEAST_CPU_SHARE * elapsed_s
    return read_bytes / elapsed_s if undisturbed else 0


if __name__ == "__main__":
    os.nice(19)
    size, *cpu_numbers = map(int, sys.argv[1:])
    figures = measure(size, cpu_numbers)
    sys.stdout.write(" ".join(map(str, figures)))
    sys.exit(not all(figures))
