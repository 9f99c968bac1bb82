from dataclasses import replace

import pytest

from spilltop.diagnosis.text import GIB
from spilltop.probes.readings.api import Claim
from spilltop.probes.readings.gpu import Card, GpuProcess
from spilltop.probes.readings.log import Load, Log
from tests.support import blueprints as b
from tests.support.rigs import PID, rig

ID = "cpu-fallback"
ON_CPU = rig(b.LLAMA_8B, "-c 8192 -ngl 99", layers=0)
IN_DOCKER = ON_CPU.with_launch(supervisor="container")


@pytest.mark.parametrize(
    ("setup", "cause", "step"),
    [
        (ON_CPU.with_image(libraries=("libggml-cpu.so",)), "CPU-only build", "-DGGML_CUDA=ON"),
        (ON_CPU.with_launch(environment={"CUDA_VISIBLE_DEVICES": ""}), "hides", "unset CUDA"),
        (ON_CPU.with_launch(environment={"CUDA_VISIBLE_DEVICES": "1"}), "hides", "unset CUDA"),
        (ON_CPU.with_launch(environment={"CUDA_VISIBLE_DEVICES": "0"}), "found no", "--list-dev"),
        (IN_DOCKER.with_image(visible_devices=()), "has no GPU", "--gpus all"),
        (IN_DOCKER, "lost the GPU", "restart the container"),
        (ON_CPU.with_server(log=Log(Load(notices=("driver-too-old",)))), "too old", "upgrade"),
        (ON_CPU.as_ollama(Claim(6 * GIB, 0)), "Ollama", "restart Ollama"),
        (
            ON_CPU.with_launch(flags={}).with_gpus(processes=(GpuProcess(PID, "x", GIB // 3),)),
            "no layers were asked for",
            "-ngl 99",
        ),
    ],
)
def test_each_cause_gets_its_own_step(setup, cause, step):
    finding = setup.finding(ID)
    assert finding.severity == "critical"
    assert cause in finding.title
    assert len(finding.title) <= 68
    assert step in finding.fix


def test_a_driver_that_does_not_match_shows_that_there_is_a_gpu():
    no_gpu = replace(ON_CPU, gpus=())
    assert no_gpu.scene().play("idle").findings == ()
    assert "reboot" in no_gpu.finding(ID, driver_problem="version-mismatch").fix


def test_ollama_in_docker_that_claims_the_gpu_and_holds_no_vram_is_caught():
    scene = IN_DOCKER.as_ollama(Claim(6 * GIB, 6 * GIB)).scene()
    verdict = scene.play("decode", threads=8).verdict
    assert (verdict.finding_id, verdict.level) == (ID, "critical")
    assert "native.cgroupdriver=cgroupfs" in verdict.fix
    assert any("reports 100% GPU" in line for line in verdict.evidence)


def test_a_server_that_is_loading_has_not_fallen_back():
    assert ON_CPU.scene().play("loading").findings == ()


@pytest.mark.parametrize(
    ("fields", "severity"),
    [
        ({"vram_total_bytes": 2 * GIB}, "info"),
        ({"vram_total_bytes": 4 * GIB}, "critical"),
        ({"card": Card(0, "intel", "Iris Xe", unified=True)}, "info"),
        ({"card": Card(0, "nvidia", "GB10", unified=True)}, "critical"),
    ],
)
def test_a_gpu_that_would_hardly_help_is_only_noted(fields, severity):
    assert ON_CPU.with_gpus(**fields).finding(ID).severity == severity
