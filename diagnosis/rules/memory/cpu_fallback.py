"""The machine has a GPU, nobody asked for the CPU, and yet the server runs there."""

import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from spilltop.diagnosis.advice import memory as advice
from spilltop.diagnosis.advice.fix import Fix
from spilltop.diagnosis.memory.devices import built_backend
from spilltop.diagnosis.memory.plan import room_on
from spilltop.diagnosis.rules.base import CLEAR, Answer, CannotTell, Firing, Rule
from spilltop.diagnosis.rules.case import Case
from spilltop.diagnosis.text import GIB, plain
from spilltop.probes.readings.gpu import Gpu

WORTHWHILE_VRAM_BYTES = 3 * GIB  # A smaller card is there to drive a display.

_FAST_APU = re.compile(r"Strix Halo|80[456]0S|Ryzen AI Max", re.IGNORECASE)
_SELECTORS = {
    "CUDA_VISIBLE_DEVICES": ("nvidia", "amd"),
    "HIP_VISIBLE_DEVICES": ("amd",),
    "ROCR_VISIBLE_DEVICES": ("amd",),
    "GGML_VK_VISIBLE_DEVICES": ("nvidia", "amd", "intel"),
}
_BUILD_OPTIONS = {"nvidia": "-DGGML_CUDA=ON", "amd": "-DGGML_HIP=ON", "intel": "-DGGML_VULKAN=ON"}


class _Cause(NamedTuple):
    words: str
    evidence: str
    fix: Fix
    other_fixes: Sequence[Fix] = ()


_DRIVER_CAUSES = {
    "version-mismatch": _Cause(
        "driver and library differ",
        "the GPU's kernel module and its library differ in version, as after an upgrade",
        Fix("reboot, so that the new kernel module loads"),
    ),
    "not-loaded": _Cause(
        "the GPU driver is not loaded",
        "the machine has a GPU, but no driver answers for it",
        Fix("load or reinstall the GPU driver (`sudo dmesg` says why it failed), then restart"),
    ),
    "no-permission": _Cause(
        "no permission to use the GPU",
        "the GPU's device files cannot be opened",
        Fix("add the server's user to the video and render groups, then restart it"),
    ),
    "driver-too-old": _Cause(
        "the driver is too old",
        "the log says that the driver is older than this build's CUDA",
        Fix("upgrade the GPU driver, or use a build for an older CUDA"),
    ),
}


def judge(case: Case) -> Answer:
    survey, placement = case.survey, case.footprint.placement
    has_gpu = survey.gpus or survey.driver_problem
    if not case.traits.runs_gguf or case.server.launch.pid is None or not has_gpu:
        return None
    if case.phase in ("loading", "sleeping"):
        return None
    if placement is None:
        return CannotTell("nothing readable shows where the weights are")
    if placement.gpu_layers != 0 or case.footprint.settings.gpu_layers == 0:
        return CLEAR
    if case.server.state in (None, "unreachable") and not case.evidence.work.enough:
        return CannotTell("the server may still be loading")
    cause = _driver(case) or _hidden(case) or _container(case) or _build(case) or _otherwise(case)
    worthwhile = survey.driver_problem or any(map(_is_worthwhile, survey.gpus))
    return Firing(
        "critical" if worthwhile else "info",
        f"The model runs on the CPU alone: {cause.words}",
        (cause.evidence, *_evidence(case)),
        (cause.fix, *cause.other_fixes),
    )


def _is_worthwhile(gpu: Gpu) -> bool:
    if gpu.card.unified:  # A laptop's integrated GPU decodes no faster than its CPU.
        return gpu.card.vendor == "nvidia" or bool(_FAST_APU.search(gpu.card.name))
    return gpu.vram_total_bytes is None or gpu.vram_total_bytes >= WORTHWHILE_VRAM_BYTES


def _vendor(case: Case) -> str:
    gpus = sorted(case.survey.gpus, key=lambda gpu: gpu.card.unified)
    return gpus[0].card.vendor if gpus else "nvidia"


def _driver(case: Case) -> _Cause | None:
    signs = (case.survey.driver_problem, *case.server.load.notices)
    return next((_DRIVER_CAUSES[sign] for sign in signs if sign in _DRIVER_CAUSES), None)


def _hidden(case: Case) -> _Cause | None:
    for name, vendors in _SELECTORS.items():
        value = (case.server.launch.environment or {}).get(name)
        if value is None or _vendor(case) not in vendors:
            continue
        first = value.partition(",")[0].strip()  # An invalid entry ends the list.
        is_index = first in map(str, range(len(case.survey.gpus)))
        if not is_index and not first.startswith(("GPU-", "MIG-")):
            setting = f"{name}={shlex.quote(plain(value))}"
            fix = Fix("shows it the GPU after a restart", env={name: None})
            return _Cause(f"{name} hides it", f"{setting} names no GPU", fix)
    return None


def _container(case: Case) -> _Cause | None:
    image, nvidia = case.server.image, _vendor(case) == "nvidia"
    found_gpu = advice.found_vram_full(case) or "no-kernel-image" in case.server.load.notices
    if case.server.launch.supervisor != "container" or found_gpu:
        return None
    if image and image.visible_devices == ():
        option = "--gpus all" if nvidia else "--device /dev/dri --device /dev/kfd"
        fix = Fix(f"run the container with `{option}`")
        return _Cause("its container has no GPU", "the container's /dev has no GPU device", fix)
    if _is_cpu_build(case) or not nvidia or case.gpus:
        return None
    return _Cause(
        "its container lost the GPU",
        "a systemd reload takes the GPU from a running container, though its devices still show",
        Fix(
            "restart the container; to keep it from recurring, set "
            '"exec-opts": ["native.cgroupdriver=cgroupfs"] in /etc/docker/daemon.json'
        ),
    )


def _is_cpu_build(case: Case) -> bool:
    server = case.server
    if "no-gpu-support" in case.server.load.notices:
        return True
    if case.traits.loads_gpu_library_late or server.image is None or server.image.devices:
        return False
    # A static build shows only the driver.
    return not built_backend(server) and not any("libcuda" in n for n in server.image.libraries)


def _build(case: Case) -> _Cause | None:
    if "no-kernel-image" in case.server.load.notices:
        evidence = "the log says that the build has no kernels for this GPU"
        fix = case.dialect.rebuild("-DCMAKE_CUDA_ARCHITECTURES=native")
        return _Cause("not built for this GPU", evidence, fix)
    if not _is_cpu_build(case):
        return None
    fix = case.dialect.gpu_build(_BUILD_OPTIONS[_vendor(case)])
    return _Cause("a CPU-only build", "the server has loaded no GPU backend", fix)


def _otherwise(case: Case) -> _Cause:
    if advice.found_vram_full(case):
        fix = Fix("close what holds the VRAM, then load the model again")
        return _Cause("no VRAM is free", "no GPU has room for a layer", fix)
    if case.gpus and case.footprint.settings.gpu_layers is None and not case.traits.has_daemon:
        planner = advice.Planner.of(case, room_on(case.gpus))
        fix = planner.fix(planner.best()) if planner else Fix("uses it", {"--n-gpu-layers": 99})
        return _Cause("no layers were asked for", "it opened the GPU, and put no layer there", fix)
    failed = {"gpu-init-failed", "no-gpu-found"}.intersection(case.server.load.notices)
    fix, *other_fixes = case.dialect.find_gpu()
    return _Cause(
        f"{case.dialect.product} did not use the GPU"
        if case.traits.has_daemon
        else "its GPU backend found no GPU",
        "the log says that the GPU failed to start" if failed else "it has no GPU in use",
        fix,
        other_fixes,
    )


def _evidence(case: Case) -> list[str]:
    lines = [advice.describe_vram(gpu) for gpu in case.survey.gpus]
    if share := case.footprint.memory.claimed_gpu_share:
        lines.insert(0, f"ollama ps reports {share:.0%} GPU, but the runner holds no such VRAM")
    cpus = case.evidence.work.median(lambda moment: moment.cpu.cpus_used)
    return [*lines, f"it keeps {cpus:.1f} CPUs busy while it works"] if cpus else lines


RULE = Rule(
    "cpu-fallback", "CPU ONLY", judge, immediate=True, symptom_of=("gpu-lost", "vram-contention")
)
