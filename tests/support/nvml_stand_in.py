"""Simulated NVIDIA cards, behind the real nvidia-ml-py.

    nvml = NvmlStandIn(folder, SimulatedGpu(sm=82, mem=85, processes={server.pid: 9 * GIB}))
    subprocess.run([...], env=os.environ | nvml.env)
    nvml.show(SimulatedGpu(error=GPU_LOST))  # at any time, even while that runs

spilltop labels these cards as simulated.
"""

import os
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.programs import program

GIB = 1 << 30
NO_PERMISSION, NOT_LOADED, GPU_LOST, MISMATCH, UNKNOWN = 4, 9, 15, 18, 999
POWER_CAP, THERMAL, HARDWARE_THERMAL = 0x4, 0x20, 0x40
SONAME = "libnvidia-ml.so.1"


@dataclass(frozen=True)
class SimulatedGpu:
    """An idle RTX 3060, unless told otherwise. Traffic is in bytes a second, sizes in bytes."""

    name: str = "NVIDIA GeForce RTX 3060"
    sm: int = 0
    mem: int = 0
    rx: float = 0
    tx: float = 0
    link: tuple[int, int] = (4, 16)
    slot_generation: int = 4
    vram: int = 12 * GIB
    reserved: int = 300 << 20
    processes: dict = field(default_factory=dict)
    """The VRAM of each pid. Their sum is what the card has in use."""
    power_w: float = 15
    power_limit_w: float = 170
    temperature: int = 45
    sm_mhz: int = 1837
    mem_mhz: int = 7301
    reasons: int = 0
    error: int = 0
    """What every call about this card fails with."""
    raw: dict = field(default_factory=dict)
    """Keys of the state file to replace. None is unsupported, and "!N" fails with error N."""

    def state(self):
        memory = f"{self.vram} {self.reserved} {sum(self.processes.values())}"
        busiest = sorted(self.processes, key=self.processes.get)[-1:] if self.sm else []
        return {
            "error": f"!{self.error}",
            "name": self.name,
            "capability": "8.6",
            "sm": self.sm,
            "mem": self.mem,
            "rx_counted": self.rx,
            "tx_counted": self.tx,
            "rx_kb": round(self.rx / 1000),
            "tx_kb": round(self.tx / 1000),
            "generation": self.link[0],
            "width": self.link[1],
            "slot_generation": self.slot_generation,
            "own_width": 16,
            "own_generation": max(4, self.slot_generation),
            "replays": 0,
            "memory": memory,
            "memory_v2": memory,
            "bus_bits": 192,
            "compute": " ".join(f"{pid}:{size}" for pid, size in self.processes.items()),
            "graphics": "",
            "process_sm": " ".join(f"{pid}:{self.sm}" for pid in busiest),
            "power_mw": round(self.power_w * 1000),
            "power_limit_mw": round(self.power_limit_w * 1000),
            "default_power_limit_mw": 170_000,
            "temperature": self.temperature,
            "sm_mhz": self.sm_mhz,
            "mem_mhz": self.mem_mhz,
            "max_sm_mhz": 2100,
            "max_mem_mhz": 7501,
            "reasons": self.reasons,
        } | self.raw


class NvmlStandIn:
    """Builds the library in `folder`. A process started with `env` sees the given cards."""

    def __init__(self, folder, *gpus):
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.library = folder / SONAME
        self._state = folder / "nvml-state"
        source = Path(__file__).with_suffix(".c")
        options = ["-shared", "-fPIC", "-pthread", f"-Wl,-soname,{SONAME}"]
        subprocess.run([program("cc"), *options, source, "-o", self.library], check=True)
        search_path = os.pathsep.join(filter(None, [str(folder), os.getenv("LD_LIBRARY_PATH")]))
        self.env = {"LD_LIBRARY_PATH": search_path, "NVML_STAND_IN": str(self._state)}
        self.show(*gpus or [SimulatedGpu()])

    def show(self, *gpus, error=0, hang=False, driver="580.00"):
        """`error` fails every call, as MISMATCH does. `hang` blocks them until the next show."""
        state = {
            "error": f"!{error}",
            "hang": 1 if hang else None,
            "count": len(gpus),
            "driver": f"{driver}-simulated",
            "cuda": 13000,
        }
        for index, gpu in enumerate(gpus):
            own = {"index": index, "uuid": f"GPU-00000000-0000-0000-0000-{index:012}"} | gpu.state()
            state |= {f"{index}.{key}": value for key, value in own.items()}
        draft = self._state.with_suffix(".new")
        draft.write_text("".join(f"\n{k} {v}" for k, v in state.items() if v is not None))
        os.utime(draft, ns=(time.time_ns(),) * 2)  # the file system's own clock is too coarse
        draft.replace(self._state)
