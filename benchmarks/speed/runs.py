"""The published runs of speeds.csv, each described as the monitor would describe it."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

from spilltop.diagnosis.speed import hardware
from spilltop.diagnosis.speed.description import GpuDevice, Step, Work
from spilltop.probes.readings.gpu import Card
from spilltop.probes.readings.system import Host, Processor, RamBandwidth

DATA = Path(__file__).with_name("speeds.csv")

# What the monitor reads from a machine or a model's header, and the table has no column for.
_AMD = re.compile(r"RX |MI[0-9]|[RW][79][79]00|Strix")
_PASCAL = re.compile(r"GTX 10|Titan Xp|Tesla P")
_ARM = re.compile(r"Raspberry|Altra")
_LATENT_MODELS = ("GLM-4.7-Flash",)
# fmt: off
_BITS = {
    "Q2_K": 3.2, "Q3_K_S": 3.6, "Q3_K_M": 4.0, "MXFP4": 4.4, "Q4_0": 4.5, "Q4_K_S": 4.6,
    "Q4_K_M": 4.9, "Q4_K_XL": 5.0, "Q5_0": 5.5, "Q5_K_S": 5.5, "Q5_K_M": 5.7, "Q5_K_XL": 5.9,
    "Q6_K": 6.6, "Q8_0": 8.5, "Q8_K_XL": 9.5, "F16": 16, "BF16": 16,
}
_PROCESSORS = {  # Cores, and the best vector instructions.
    "Core i3-1315U": (2, "avx_vnni"), "Core i5-4278U": (2, "avx2"), "Core i7-7700": (4, "avx2"),
    "Core i7-8700": (6, "avx2"), "Core i9-10900X": (10, "avx512_vnni"),
    "EPYC 9554": (64, "avx512_vnni"), "M2 Max": (8, "i8mm"), "Ryzen 7 3700X": (8, "avx2"),
    "Ryzen 9 5950X": (16, "avx2"), "Ryzen 9 7950X": (16, "avx512_vnni"),
    "Xeon E5-2683 v4": (16, "avx2"),
    "": (8, "avx_vnni"),  # One source names none: taken to be a desktop of its year.
}
# fmt: on
# These two tables date from 2023 and 2024, when flash attention was absent or off by default.
_OLD_SOURCES = ("XiongjieDai", "discussions/4167")
# With one slot, the model asks only whether there are experts.
_SOME_EXPERT_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Run:
    row: dict[str, str]
    step: Step
    tokens_per_s: float
    hardware: frozenset[str]
    """Its GPU, and its CPU if that holds weights."""

    def number(self, column):
        return float(self.row[column] or 0)


def read_runs():
    with DATA.open(newline="") as file:
        return [_run(row) for row in csv.DictReader(file)]


def _run(row):
    def number(column):
        return float(row[column] or 0)

    layers = number("layers")
    cpu_layers = min(number("cpu_layers"), layers) if row["gpu"] else layers
    cache = number("kv_bytes_per_token_depth") * number("depth") / layers
    cpu_bytes, gpu_layers = number("cpu_active_bytes"), layers - cpu_layers
    has_experts = row["kind"] == "moe" or bool(re.search(r"-A[0-9]+B", row["model"]))
    old = any(source in row["source"] for source in _OLD_SOURCES)
    cpu_name = row["cpu"].partition(" (")[0]
    step = Step(
        on_gpus=Work(number("active_weight_bytes") - cpu_bytes, 0, gpu_layers, cache * gpu_layers),
        on_cpu=Work(cpu_bytes, 0, cpu_layers, cache * cpu_layers),
        gpus=_gpus(row),
        cpu=_cpu(cpu_name, row) if cpu_bytes else None,
        bits_per_weight=_BITS[
            "MXFP4" if "gpt-oss" in row["model"] else row["quant"].removeprefix("UD-")
        ],
        active_expert_share=_SOME_EXPERT_SHARE if has_experts else 1,
        recurrent=row["kind"] == "hybrid",
        latent_attention=row["model"] in _LATENT_MODELS,
        crossings=int(number("cpu_expert_layers")),
        backend=row["backend"],
        old_build=old,
        arm_host=bool(_ARM.search(row["cpu"])),
        flash_attention=not old,
    )
    names = frozenset(filter(None, (row["gpu"], cpu_name if cpu_bytes else "")))
    return Run(row, step, number("decode_tokens_per_s"), names)


def _gpus(row):
    name, count = row["gpu"], int(row["gpu_count"])
    if not count:
        return ()
    vendor = "intel" if name.startswith("Arc") else "amd" if _AMD.match(name) else "nvidia"
    card = Card(0, vendor, name, compute_capability=(6, 1) if _PASCAL.match(name) else None)
    family = "apple" if row["backend"] == "Metal" else hardware.family_of(card)
    return (GpuDevice(family, float(row["vram_gb_per_s"]) * 1e9, 1 / count),) * count


def _cpu(name, row):
    cores, feature = _PROCESSORS[name]
    processor = Processor(name, 2 * cores, (feature,))
    threads = re.search(r"([0-9]+) threads", row["cpu"])
    ram = RamBandwidth(peak_bytes_per_s=float(row["ram_gb_per_s"] or 0) * 1e9)
    host = Host(processor, ram_bandwidth=ram)
    return hardware.cpu_device(host, int(threads[1]) if threads else cores)
