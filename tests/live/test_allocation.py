"""The arithmetic behind the made-up rigs, against llama.cpp's own plan for a load."""

import os
import re
import subprocess

import pytest

from tests.support import blueprints as b
from tests.support.allocation import Allocation
from tests.support.models import write_hollow
from tests.support.programs import llama, software_gpu
from tests.support.rigs import flags_of

MIB = 1 << 20


def plan(folder, blueprint, line, build="current", env=None):
    """Our allocation; llama.cpp's MiB of weights and cache on its first device; its compute."""
    line = f"-np 1 -fa on {line}"
    model = write_hollow(folder / "hollow.gguf", blueprint)
    command = [
        llama("llama-fit-params", build),
        "-m",
        model,
        "--fit-print",
        "on",
        "-v",
        *line.split(),
    ]
    done = subprocess.run(
        command, env=os.environ | (env or {}), capture_output=True, errors="replace", check=True
    )
    compute = re.search(r"compute buffer size = +(\d+)", done.stderr)[1]
    return Allocation(blueprint, flags_of(line)), *map(int, (*done.stdout.split()[1:3], compute))


@pytest.mark.parametrize(
    ("blueprint", "line"),
    [
        (b.QWEN3_14B, "-c 32768 -fa off"),
        (b.LLAMA_70B, "-c 131072 -ctk q8_0 -ctv q8_0"),
        (b.QWEN3_30B_A3B, "-c 32768 -ub 4096 -b 4096"),
        (b.GEMMA3_27B, "-c 8192"),
    ],
)
def test_a_large_models_cache_and_compute_buffer(tmp_path, blueprint, line):
    ours, _, cache, compute = plan(tmp_path, blueprint, f"--device none {line}")
    assert ours.ram_cache_bytes / MIB == pytest.approx(cache, rel=0.001)
    assert ours.compute_bytes() / MIB == pytest.approx(compute, rel=0.05)


# The software GPU takes no tensor over 128 MiB, so only small models can be split.
# Of the builds, conda-forge's has the Vulkan back end.
@pytest.mark.parametrize(
    ("blueprint", "line"),
    [
        (b.DENSE, "-c 8192 -ngl 10"),
        (b.MOE, "-c 8192 -ngl 99 --n-cpu-moe 3"),
        (b.SLIDING, "-c 5000 -np 3 -ngl 5"),
        (b.HYBRID, "-c 8192 -ngl 99"),
        (b.LATENT, "-c 8192 -ngl 3"),
    ],
)
def test_what_goes_to_the_gpu(tmp_path, blueprint, line):
    ours, weights, cache, _ = plan(tmp_path, blueprint, line, "9222", software_gpu())
    assert (ours.vram_weight_bytes // MIB, ours.vram_cache_bytes // MIB) == (weights, cache)
