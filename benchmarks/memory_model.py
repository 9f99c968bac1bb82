"""Measures the header reader, and the memory model against llama.cpp's own plan for a load.

python -m benchmarks.memory_model
"""

import os
import re
import statistics
import subprocess
import tempfile
import time
import tracemalloc
from pathlib import Path

from spilltop.diagnosis.memory.budget import budget_of
from spilltop.diagnosis.memory.settings import settings_from
from spilltop.diagnosis.memory.shape import shape_of
from spilltop.diagnosis.memory.split import split_for
from spilltop.diagnosis.text import MIB
from spilltop.probes.gguf import read_model
from tests.support import blueprints
from tests.support.models import write_hollow
from tests.support.programs import llama, software_gpu
from tests.support.rigs import flags_of

# The software GPU takes no tensor over 128 MiB, so the large models are planned for the CPU.
LARGE = (blueprints.LLAMA_8B, blueprints.QWEN3_14B, blueprints.GEMMA3_27B, blueprints.QWEN3_30B_A3B)
SMALL = (blueprints.DENSE, blueprints.MOE, blueprints.SLIDING)
ON_CPU = (
    "-c 8192",
    "-c 131072",
    "-c 32768 -ub 2048",
    "-c 32768 -ctk q8_0 -ctv q8_0",
    "-c 32768 -fa off",
)
ON_GPU = ("-c 8192", "-c 32768", "-c 32768 -np 4", "-c 8192 -ngl 5", "-c 8192 --n-cpu-moe 3")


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


def compare(path: Path, line: str) -> None:
    line = f"-np 1 -ngl 99 -fa on {line}"
    done = subprocess.run(
        [llama("llama-fit-params"), "-m", path, "--fit-print", "on", "-v", *line.split()],
        env=os.environ | software_gpu(),
        capture_output=True,
        errors="replace",
        check=True,
    )
    # Its summary counts the compute buffer twice where BLAS and the CPU share it; its log does not.
    compute = re.search(r"compute buffer size = +(\d+)", done.stderr)
    assert compute
    theirs = (*done.stdout.split()[1:3], compute[1])
    shape, settings = shape_of(read_model(path)), settings_from(flags_of(line))
    assert shape
    vram, ram = budget_of(split_for(shape, settings), settings)
    usage = vram if vram.weight_bytes else ram
    ours = (usage.weight_bytes, usage.kv_bytes, usage.compute_bytes)
    pairs = (f"{size // MIB:>6} / {their:<6}" for size, their in zip(ours, theirs, strict=True))
    print(f"  {line:64}", *pairs)


def main() -> None:
    print("MiB, spilltop / llama.cpp: weights, KV cache, compute")
    with tempfile.TemporaryDirectory() as folder:
        for blueprint in LARGE + SMALL:
            path = write_hollow(Path(folder, f"{blueprint.name}.gguf"), blueprint)
            print(blueprint.name, end=", header of ")
            measure_header(path)
            for line in ON_GPU if blueprint in SMALL else (f"--device none {x}" for x in ON_CPU):
                compare(path, line)


if __name__ == "__main__":
    main()
