"""Records the demo: a real llama-server that is healthy, then offloaded, then thrashing.

Its "GPU" is llama.cpp's RPC server on loopback, so the placement and the speeds are real and only
the GPU's meters are made up. Run it as root, on a quiet machine, with a build that has RPC:

    python -m scripts.record_demo PATH/TO/llama-server
"""

import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace as replace_blueprint
from pathlib import Path

import psutil
from msgspec.structs import replace

from scripts.recording import recording
from spilltop.commands.demo import RECORDING
from spilltop.diagnosis.engine import Diagnosis
from spilltop.diagnosis.text import GIB, MIB
from spilltop.probes.readings.gpu import Card, Gpu, GpuProcess, GpuSurvey, Link
from spilltop.probes.readings.source import SourceStatus
from tests.support.blueprints import LLAMA_8B
from tests.support.cgroups import child_cgroup, uncached_copy
from tests.support.llama_server import LlamaServer, free_port, rpc_device
from tests.support.models import write_model

MODEL = replace_blueprint(
    LLAMA_8B, name="demo-1B", blocks=16, width=2048, feed_forward=8192, head_size=64, quant="Q8_0"
)
LINK = Link(4, 8)
CARD = Card(
    0,
    "nvidia",
    "Demo GPU",
    bandwidth_bytes_per_s=28e9,
    slot_link=LINK,
    own_link=LINK,
    default_power_limit_w=75,
    simulated=True,
)
VRAM_BYTES, DRIVER_BYTES = 4 * GIB, 300 * MIB
DEVICE_THREADS = 2


class SimulatedGpu:
    """As busy as the RPC server is, and holding what it holds."""

    def __init__(self, device):
        self._device = device
        self._diagnosis = Diagnosis()

    def add_to(self, sample):
        decoding = any(s.phase == "decode" for s in self._diagnosis.update(sample).servers)
        sm = min(round(self._device.cpu_percent() / DEVICE_THREADS), 100)
        held = self._device.memory_info().rss + DRIVER_BYTES if sample.servers else 0
        gpu = Gpu(
            CARD,
            sm_percent=sm,
            mem_percent=round(sm * (0.92 if decoding else 0.25)),
            pcie_rx_bytes_per_s=sm * (0.5e6 if decoding else 4e6),
            pcie_tx_bytes_per_s=sm * 0.2e6,
            link=LINK,
            vram_total_bytes=VRAM_BYTES,
            vram_used_bytes=held,
            vram_free_bytes=VRAM_BYTES - held,
            power_w=10 + 0.6 * sm,
            power_limit_w=75,
            temperature_c=48 + sm // 8,
            throttles=(),
            processes=tuple(GpuProcess(s.launch.pid, "llama-server", held) for s in sample.servers),
        )
        status = SourceStatus("gpu", "ok", "simulated for the demo")
        sources = tuple(status if source.name == "gpu" else source for source in sample.sources)
        servers = tuple(map(_as_if_local, sample.servers))
        return replace(sample, survey=GpuSurvey((gpu,)), sources=sources, servers=servers)


def _as_if_local(server):
    flags = {name: value for name, value in server.launch.flags.items() if name != "--rpc"}
    return replace(server, launch=replace(server.launch, flags=flags))


def main(binary):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        (folder / "source").mkdir()
        write_model(folder / "source" / "demo-1B-Q8_0.gguf", MODEL)
        model = uncached_copy(folder / "source" / "demo-1B-Q8_0.gguf", folder)
        group, port = stack.enter_context(child_cgroup()), free_port()
        device, address = stack.enter_context(rpc_device(binary, DEVICE_THREADS))

        def serve(*flags):
            common = ("-m", model, "--rpc", address, "-t", 1, "-cram", 0)
            options = {"binary": binary, "port": port, "wrapper": group.wrapper}
            server = LlamaServer(folder / "server.log", *common, "-b", 64, *flags, **options)
            stack.callback(server.stop)
            return server.wait_until_ready()

        def converse(server, *turns):
            for prompt, reply in turns:
                time.sleep(2)
                server.complete(prompt, reply)

        server, gpu = serve("-c", 8192, "-ngl", 99), SimulatedGpu(device)
        with recording(server.pid, RECORDING, folder, gpu.add_to):
            converse(server, (200, 110), (130, 130), (200, 110))
            server.stop()
            server = serve("-c", 131072, "-ngl", 8)
            converse(server, (200, 90), (130, 90))
            mapped = psutil.Process(server.pid).memory_info().shared
            group.limit_memory(group.anonymous_bytes() + mapped // 2)
            converse(server, (16, 40))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
