"""Measures the header reader, and the memory model against what a real llama-server reserves.

python -m benchmarks.memory_model
"""

import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

from spilltop.diagnosis.text import MIB
from spilltop.probes.gguf import read_model
from tests.support import blueprints
from tests.support.llama_server import rpc_device
from tests.support.models import write_hollow
from tests.support.reserved import CASES, Case, modelled, reserved

MODELS = (
    blueprints.QWEN3_14B,
    blueprints.QWEN3_30B_A3B,
    blueprints.GEMMA3_27B,
    blueprints.GLM47_FLASH,
    blueprints.QWEN35_9B,
)
SETTINGS = (
    ("-np 1 -c 8192", 1),
    ("-np 1 -c 131072", 1),
    ("-np 1 -c 32768 -ub 4096 -b 4096", 1),
    ("-np 1 -c 32768 -fa off", 1),
    ("-np 1 -c 32768 -ngl 20", 1),
    ("-np 4 -c 32768 -ctk q8_0 -ctv q8_0", 1),
    ("-np 1 -c 32768", 2),
)


def measure_header(path: Path) -> None:
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        model = read_model(path)
        seconds.append(time.perf_counter() - start)
    tracemalloc.start()
    read_model(path)
    peak_mib = tracemalloc.get_traced_memory()[1] / MIB
    tracemalloc.stop()
    print(f"{model.vocabulary} tokens: {statistics.median(seconds):.3f} s, {peak_mib:.1f} MiB")


def compare(case: Case, folder: str, devices: tuple[str, ...]) -> list[float]:
    """Our compute buffer over the server's, on each device."""
    words = case.words(folder)
    real, real_ram = reserved(words, devices[: case.devices])
    ours, our_ram = modelled(words, case.devices)
    rows = list(zip(ours or [our_ram], real or [real_ram], strict=True))
    for row in rows:
        print(f"{case!s:80}", *(f"{a:>6} / {b:<6}" for a, b in zip(*row, strict=True)))
    return [our[2] / their[2] for our, their in rows]


def main() -> None:
    grid = [Case(model, *settings) for model in MODELS for settings in SETTINGS]
    cases = {str(case): case for case in (*grid, *CASES)}.values()
    with tempfile.TemporaryDirectory() as folder, rpc_device() as one, rpc_device() as two:
        measure_header(write_hollow(Path(folder, "header.gguf"), blueprints.QWEN3_14B))
        print("MiB, spilltop / llama-server: weights, KV cache, compute")
        ratios = [ratio for case in cases for ratio in compare(case, folder, (one[1], two[1]))]
    print(f"{len(cases)} cases: compute is {min(ratios):.2f} to {max(ratios):.2f} of the real one")


if __name__ == "__main__":
    main()
