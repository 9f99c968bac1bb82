"""A big model as a server would hold it: the mapping it would leave and the VRAM it would take."""

from dataclasses import dataclass, replace

from msgspec.structs import asdict
from msgspec.structs import replace as replace_fields

from spilltop.diagnosis.memory.footprint import FootprintTracker
from spilltop.diagnosis.text import GIB, MIB
from spilltop.probes.readings.api import Api, Props
from spilltop.probes.readings.gpu import Card, Gpu, GpuProcess, Link
from spilltop.probes.readings.model import Image, MappedRange
from spilltop.probes.readings.sample import Launch, Server
from spilltop.probes.readings.system import Process
from tests.support.allocation import Allocation
from tests.support.scenes import PID, Scene

CUDA_CONTEXT_BYTES = 320 * MIB
CUDA_LIBRARIES = ("libggml-base.so", "libggml-cpu.so", "libggml-cuda.so", "libcuda.so.1")
X16 = Link(4, 16)
RTX_3090 = {
    "own_link": X16,
    "slot_link": X16,
    "default_power_limit_w": 350,
    "max_sm_clock_mhz": 2100,
    "max_mem_clock_mhz": 9751,
    "bandwidth_bytes_per_s": 936e9,
}
_PAGE_BYTES = 4096
_LONG_NAMES = {
    "-c": "--ctx-size",
    "-ngl": "--n-gpu-layers",
    "-np": "--parallel",
    "-fa": "--flash-attn",
    "-ub": "--ubatch-size",
    "-b": "--batch-size",
    "-ot": "--override-tensor",
    "-ctk": "--cache-type-k",
    "-ctv": "--cache-type-v",
    "-sm": "--split-mode",
    "-ts": "--tensor-split",
}


@dataclass(frozen=True)
class Rig:
    server: Server
    gpus: tuple[Gpu, ...]

    @property
    def footprint(self):
        return FootprintTracker().update(self.server, self.gpus)

    def scene(self, **attributes):
        server, launch = self.server, asdict(self.server.launch)
        rig_attributes = {
            "gpus": self.gpus,
            "model": server.model,
            "image": server.image,
            "load": server.log and server.log.load,
            "props": server.api.props,
            "anonymous": server.process.anonymous_bytes,
            "file_bytes": server.process.file_bytes,
            "ram_total": 128 * GIB,
            "ram_available": 120 * GIB,
        }
        return Scene(flags=launch.pop("flags"), launch=launch, **rig_attributes | attributes)

    def finding(self, finding_id, **attributes):
        """As raised on an idle server."""
        scene = self.scene(**attributes)
        scene.play("idle", 3)
        return scene.finding(finding_id)

    def with_server(self, **fields):
        return replace(self, server=replace_fields(self.server, **fields))

    def with_launch(self, **fields):
        return self.with_server(launch=replace_fields(self.server.launch, **fields))

    def with_image(self, **fields):
        return self.with_server(image=replace_fields(self.server.image, **fields))

    def with_gpus(self, **fields):
        return replace(self, gpus=tuple(replace_fields(gpu, **fields) for gpu in self.gpus))

    def with_cards(self, **facts):
        gpus = (replace_fields(gpu, card=replace_fields(gpu.card, **facts)) for gpu in self.gpus)
        return replace(self, gpus=tuple(gpus))

    def as_ollama(self, claim=None):
        """As packaged: another user's process."""
        props = replace_fields(self.server.api.props, claim=claim)
        return self.with_launch(kind="ollama").with_server(image=None, api=Api("ready", props))


def meters(sm, mem, rx_mb=50, tx_mb=10, **fields):
    """A GPU's readings, for `Scene.play`."""
    load = {"sm_percent": sm, "mem_percent": mem, "link": X16, "throttles": ()}
    traffic = {"pcie_rx_bytes_per_s": rx_mb * 1e6, "pcie_tx_bytes_per_s": tx_mb * 1e6}
    return load | traffic | fields


def flags_of(line):
    flags, name = {}, None
    for word in line.split():
        if word.startswith("-"):
            name = _LONG_NAMES.get(word, word)
        flags[name] = "" if word.startswith("-") else word
    return flags


def rig(blueprint, line, vram_gib=(24,), *, layers=None, last_experts=0, others=None, extra_gib=0):
    """`layers` and `last_experts` are what --fit chose. `others` gives GiB by process name."""
    model = blueprint.reading()
    flags = flags_of(line)
    slots = int(flags.get("--parallel", 4))
    server = Server(Launch("llama.cpp", PID, flags=flags), api=Api("ready", Props(slots=slots)))
    held = Allocation(blueprint, flags, layers, last_experts)
    own = held.vram_bytes(len(vram_gib)) + int(extra_gib * GIB)
    server = replace_fields(
        server,
        model=model,
        image=Image((_span(model, held),), CUDA_LIBRARIES, ("/dev/nvidia0",) if own else ()),
        process=Process(0, anonymous_bytes=held.ram_cache_bytes, file_bytes=held.ram_weight_bytes),
    )
    gpus = (
        _gpu(index, size, int(own * size / sum(vram_gib)), others if others and not index else {})
        for index, size in enumerate(vram_gib)
    )
    return Rig(server, tuple(gpus))


def _span(model, held):
    kept = held.tensors_on_cpu
    start, end = kept[0].offset, kept[-1].offset + kept[-1].size_bytes
    return MappedRange(model.files[0], start - start % _PAGE_BYTES, end + -end % _PAGE_BYTES)


def _gpu(index, size_gib, own_bytes, others):
    processes = [
        GpuProcess(100 + number, name, int(gib * GIB))
        for number, (name, gib) in enumerate(others.items())
    ]
    total = int(size_gib * GIB)
    if own_bytes:
        room = total - sum(process.vram_bytes for process in processes)
        processes.append(GpuProcess(PID, "llama-server", min(own_bytes + CUDA_CONTEXT_BYTES, room)))
    used = sum(process.vram_bytes for process in processes)
    return Gpu(
        Card(index, "nvidia", f"NVIDIA {size_gib} GB"),
        vram_total_bytes=total,
        vram_used_bytes=used,
        vram_free_bytes=total - used,
        processes=tuple(processes),
    )
