"""A real server on the software GPU, beside a simulated card that lists it."""

from spilltop.diagnosis.text import GIB
from tests.support.load import working
from tests.support.nvml_stand_in import POWER_CAP, NvmlStandIn, SimulatedGpu
from tests.support.programs import VULKAN_BUILD, software_gpu


def test_a_lowered_power_limit_is_named_until_it_is_raised(serve, watch, models, tmp_path):
    server = serve(
        "-m", models.tiny, "-c", 2048, "-ngl", 99, "-t", 1, env=software_gpu(), build=VULKAN_BUILD
    )
    busy = {"sm": 95, "mem": 80, "processes": {server.pid: 9 * GIB}}
    capped = SimulatedGpu(**busy, power_w=99, power_limit_w=100, reasons=POWER_CAP)
    nvml = NvmlStandIn(tmp_path, capped)
    watcher = watch("--pid", server.pid, env=nvml.env)
    with working(server, predict=200):
        fix = watcher.until_finding("gpu-throttled")["fix"]
        assert fix.startswith("sudo nvidia-smi -i 0 -pl 170")
        nvml.show(SimulatedGpu(**busy))
        watcher.until(lambda frame: "gpu-throttled" in frame["verdict"]["checked"], "it to clear")


def test_a_process_that_holds_the_vram_is_named_as_the_cause_of_the_offload(
    serve, watch, spawn, models, tmp_path
):
    server = serve(
        "-m",
        models.dense,
        "-c",
        4096,
        "-ngl",
        10,
        "--no-warmup",
        env=software_gpu(),
        build=VULKAN_BUILD,
    )
    rival, _ = spawn("sleep", 600)
    held = {server.pid: GIB // 2, rival.pid: 11 * GIB}
    nvml = NvmlStandIn(tmp_path, SimulatedGpu(processes=held))
    watcher = watch("--pid", server.pid, env=nvml.env)
    assert f"close sleep (pid {rival.pid})" in watcher.until_finding("vram-contention")["fix"]
    assert watcher.until_finding("partial-offload")["caused_by"] == "vram-contention"
