"""What may be slowing decode when no rule can prove a cause, ranked by what the machine shows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from spilltop.diagnosis.frame.finding import Suspect
from spilltop.diagnosis.rules.case import Case
from spilltop.diagnosis.rules.gpu_meters import load_of, meters_of
from spilltop.diagnosis.rules.host_suspects import host_suspects
from spilltop.diagnosis.rules.threads import busy_threads
from spilltop.diagnosis.rules.workload import share_of
from spilltop.diagnosis.speed.budget import TokenBudget
from spilltop.diagnosis.text import plain, size

SHOWN = 3
BUSY_SM_PERCENT = 60
FULL_SHARE = 0.95
WAITING_CPUS = 0.15
FOREIGN_SHARE = 0.3
SLOWEST_RAM_SHARE = 0.35
"""One channel of slow RAM leaves this much of the speed. A wider gap needs another cause."""

_Weighed = Iterator[tuple[float, Suspect]]
"""0.8 and more: a reading points at it. 0.5 or so: it fits. Under 0.3: it is merely common."""


@dataclass(frozen=True)
class _Signs:
    case: Case
    speed_share: float
    """Measured over expected."""
    cpu_share: float
    """Of the expected time."""
    sm_percent: float | None


def suspects_of_slow_decode(
    case: Case, measured: float, budget: TokenBudget
) -> tuple[Suspect, ...]:
    """Never none."""
    signs = _Signs(
        case,
        speed_share=measured / budget.tokens_per_s,
        cpu_share=budget.parts_s.get("cpu_weights", 0) / budget.seconds if case.gpus else 1,
        sm_percent=load_of(case, meters_of(case, case.evidence.decode)).sm if case.gpus else None,
    )
    weighed = (each for source in _SOURCES for each in source(signs))
    return tuple(suspect for _, suspect in sorted(weighed, key=lambda each: -each[0]))[:SHOWN]


def _build(signs: _Signs) -> _Weighed:
    if signs.speed_share < SLOWEST_RAM_SHARE and signs.cpu_share > 0.5:
        weight, why = 0.7, "the CPU is busy, and slow RAM could not cost this much"
    elif signs.sm_percent is not None and signs.sm_percent < BUSY_SM_PERCENT:
        weight, why = 0.45, "the GPU waits for the code that feeds it"
    else:
        weight, why = 0.25, "builds differ severalfold on the same hardware"
    yield (
        weight,
        Suspect(
            "a debug, old or unoptimised build", why, "compare with a current official release"
        ),
    )


def _hot_code(signs: _Signs) -> _Weighed:
    profile = signs.case.profiles.get("decode")
    foreign = [h for h in profile.hotspots if h.symbol_class == "other"] if profile else []
    if foreign and (share := share_of(profile, "other")) >= FOREIGN_SHARE:
        why = f"{share:.0%} of the CPU's time is outside the model's kernels"
        check = f"look for {foreign[0].symbol} in the build, or in LD_PRELOAD"
        yield 0.9, Suspect(f"code in {foreign[0].library}", why, check)


def _cores(signs: _Signs) -> _Weighed:
    case, decode = signs.case, signs.case.evidence.decode
    cores, threads, flag = case.server.cores, busy_threads(case), case.dialect.name("--threads")
    if (waiting := decode.median(lambda moment: moment.cpu.cpus_waiting) or 0) >= WAITING_CPUS:
        why = f"its threads wait {waiting:.1f} s a second for a CPU"
        yield 0.8, Suspect("other work on its cores", why, "look for it in `top`")
    if signs.cpu_share < 0.2:
        return
    if cores and threads and threads > cores.performance:
        why = f"{threads} threads share {cores.performance} full cores, and wait for the slowest"
        yield 0.8, Suspect("too many threads", why, f"compare with {flag} {cores.performance}")


def _host(signs: _Signs) -> _Weighed:
    return host_suspects(signs.case, signs.cpu_share)


def _ram(signs: _Signs) -> _Weighed:
    host = signs.case.host
    if signs.cpu_share < 0.2 and not any(gpu.card.unified for gpu in signs.case.gpus):
        return
    if not (host and host.ram_bandwidth):
        why = "its speed is unknown here, and the weights are read from it"
        check = "count the channels and see the speed in `sudo dmidecode -t memory`"
        weight = 0.6 if signs.speed_share >= SLOWEST_RAM_SHARE else 0.3
        yield weight, Suspect("RAM on one channel or at a low speed", why, check)


def _gpus(signs: _Signs) -> _Weighed:
    case, busy = signs.case, (signs.sm_percent or 0) >= BUSY_SM_PERCENT
    for gpu in case.gpus:
        used, total = gpu.vram_used_bytes, gpu.vram_total_bytes
        if used and total and used >= FULL_SHARE * total and not gpu.card.unified:
            why = f"GPU {gpu.card.index} has {size(total - used)} free"
            check = f"compare with a smaller {case.dialect.name('--ctx-size')}"
            yield 0.8 if busy else 0.5, Suspect("buffers moved to RAM by the driver", why, check)
            break
    if held := next((gpu for gpu in case.gpus if gpu.throttles), None):
        why = f"GPU {held.card.index} reports {', '.join(held.throttles or ())}"
        yield 0.55, Suspect("the GPU's clocks", why, "compare its clocks under load with their top")
    if case.gpus and signs.sm_percent is not None and not busy and signs.cpu_share < 0.5:
        why = f"the GPU is busy only {signs.sm_percent:.0f}% of the time"
        check = "compare a request with no grammar, tools or logprobs, and top_k 40"
        yield 0.65, Suspect("sampling or another step on the CPU", why, check)
    if len(case.gpus) > 1:
        check = "compare a smaller model on each card alone"
        yield 0.4, Suspect("one slow card or link", "each token crosses all of them", check)


def _kernels(signs: _Signs) -> _Weighed:
    case, model = signs.case, signs.case.server.model
    backend, quant = case.footprint.backend, plain(model.quant or "") if model else ""
    if backend == "Vulkan" and any(gpu.card.vendor == "nvidia" for gpu in case.gpus):
        yield (
            0.6,
            Suspect("the Vulkan back end", "CUDA is faster on this card", "compare a CUDA build"),
        )
    elif case.gpus:
        other = {
            "Vulkan": "a ROCm or SYCL build",
            "ROCm": "a Vulkan build",
            "SYCL": "a Vulkan build",
        }
        check = f"compare {other.get(backend or '', 'another driver version')}"
        why = (
            "the GPU is busy, but does little"
            if (signs.sm_percent or 0) >= BUSY_SM_PERCENT
            else "some are slow for some models"
        )
        yield 0.5, Suspect(f"the {backend or 'GPU'} back end or its driver", why, check)
    if quant.startswith(("IQ", "BF16", "F32", "TQ")):
        why = f"{quant} has no fast kernel on many devices"
        yield 0.6, Suspect("the model's quant", why, "compare Q4_K_M or Q8_0")
    settings = case.footprint.settings
    if case.gpus and {settings.cache_type_k, settings.cache_type_v} - {"f16", "bf16", "f32"}:
        why = f"it is {settings.cache_type_k}/{settings.cache_type_v}, and attention must unpack it"
        check = f"compare with {case.dialect.name('--cache-type-k')} f16 and the same for V"
        yield 0.55, Suspect("the quantised KV cache", why, check)


_SOURCES: tuple[Callable[[_Signs], _Weighed], ...] = (
    _hot_code, _cores, _host, _gpus, _build, _ram, _kernels,
)  # fmt: skip
