"""The server belongs to one ordinary user, and the monitor to another."""

import os
import shlex

from tests.support.cgroups import child_cgroup, uncached_copy
from tests.support.llama_server import free_port, wait_for
from tests.support.load import until_decoding, until_thrashing
from tests.support.nvml_stand_in import NvmlStandIn, SimulatedGpu
from tests.support.programs import llama
from tests.support.users import MONITOR_UID, SERVER_UID, as_user
from tests.support.watcher import finding, source


def test_it_shows_phase_gpu_and_placement_and_the_one_command_that_adds_the_rest(
    serve, watch, models, tmp_path
):
    flags = ("-m", models.tiny, "-t", 1, "-c", 1024, "-ngl", 3)
    server = serve(*flags, wrapper=as_user(SERVER_UID, models.tiny))
    card = SimulatedGpu(sm=40, mem=30, processes={server.pid: 400 << 20})
    nvml = NvmlStandIn(tmp_path / "nvml", card)
    monitor = as_user(MONITOR_UID, models.tiny, tmp_path / "nvml")
    watcher = watch("--pid", server.pid, "--interval", 0.2, wrapper=monitor, env=nvml.env)
    seen = until_decoding(server, watcher, phase_source="slots", gpu_indices=[0])
    frame = watcher.frames[-1]
    assert frame["gpus"][0]["sm_percent"] == 40
    placement = seen["placement"]
    assert (placement["gpu_layers"], placement["total_layers"], placement["estimate"]) == (
        3,
        5,
        True,
    )
    assert seen["cpu"]["disk_read_bytes_per_s"] is None

    (remedy,) = {status["remedy"] for status in frame["sources"] if status["state"] == "denied"}
    sudo, *command = shlex.split(remedy)
    assert (sudo, command[0][0]) == ("sudo", "/")
    as_sudo = watch(command=["sh", "-c", f"exec env -i -C / {shlex.join(command)}"])
    frame = as_sudo.until(lambda frame: source(frame, "mapping"), "the mapping")
    assert source(frame, "mapping")["state"] == "ok"


def test_it_flags_thrashing_with_the_pressure(serve, watch, models, tmp_path):
    with child_cgroup() as group:
        model = uncached_copy(models.dense, tmp_path)
        wrapper = [*group.wrapper, *as_user(SERVER_UID, model)]
        server = serve("-m", model, "-t", 1, "-c", 1024, "-cram", 0, wrapper=wrapper)
        watcher = watch("--pid", server.pid, "--interval", 0.5, wrapper=as_user(MONITOR_UID))
        frame = until_thrashing(server, watcher, group, model)
    assert source(frame, "mapping")["state"] == "denied"
    assert "its cgroup is limited to" in finding(frame, "thrashing")["title"]
    if source(frame, "pressure")["state"] == "ok":
        assert frame["pressure"]["io"]["some_percent"] > 0


def test_a_port_that_only_its_variables_name_leaves_the_outside_signals(spawn, watch, models):
    command = (*as_user(SERVER_UID, models.tiny), llama(), "-m", models.tiny, "-c", 512)
    server, log = spawn(*command, env=os.environ | {"LLAMA_ARG_PORT": str(free_port())})
    wait_for(lambda: "listening" in log.read_text(), "the server")
    watcher = watch("--pid", server.pid, "--interval", 0.2, wrapper=as_user(MONITOR_UID))
    watcher.until_server(phase="idle", phase_source="process")
    assert source(watcher.frames[-1], "http")["remedy"].startswith("sudo /")
