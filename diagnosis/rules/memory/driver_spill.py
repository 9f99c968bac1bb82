"""The driver backs VRAM with system RAM, so the GPU reads its own buffers across the bus."""

from typing import NamedTuple

from spilltop.diagnosis.advice import memory as advice
from spilltop.diagnosis.advice.fix import Fix
from spilltop.diagnosis.frame.finding import Severity
from spilltop.diagnosis.memory.devices import Holding
from spilltop.diagnosis.memory.room import free_bytes
from spilltop.diagnosis.rules.base import CLEAR, TOO_LITTLE_WORK, Answer, CannotTell, Firing, Rule
from spilltop.diagnosis.rules.case import Case
from spilltop.diagnosis.rules.gpu.gpu_contention import is_contended
from spilltop.diagnosis.rules.gpu_meters import Meters, mean, meters_of, shares_layers
from spilltop.diagnosis.text import GIB, size, throughput
from spilltop.probes.readings.gpu import Gpu

SPILLED_BYTES = GIB  # Beyond the server's own host buffers. Staging and queues take less.
FULL_VRAM_SHARE = 0.95
# Kernels always running, yet hardly touching VRAM. Healthy decode has mem at 40% or more.
STALLED_SM_PERCENT = 85
STALLED_DECODE_MEM_PERCENT = 12
STALLED_MEM_PERCENT = 6  # In any phase: a prefill that is bound by arithmetic goes down to 10%.
BUS_TRAFFIC_BYTES_PER_S = 1e9  # Without it, a kernel that spins looks the same.
STREAMED_DECODE_MEM_PERCENT = 35  # A spill of a twentieth leaves mem at about 20%.
UNIFIED_MEMORY = "GGML_CUDA_ENABLE_UNIFIED_MEMORY"


class _Spill(NamedTuple):
    title: str
    evidence: tuple[str, ...]
    severity: Severity = "critical"


def judge(case: Case) -> Answer:
    gpus = [gpu for gpu in case.gpus if not gpu.card.unified]
    if not gpus or case.phase in ("loading", "sleeping"):
        return None
    measured = [holding for holding in case.footprint.holdings if _spilled(holding) is not None]
    if measured:
        spill = _in_gtt(case, measured)
    elif not case.evidence.work.enough:
        return TOO_LITTLE_WORK
    elif all(gpu.sm_percent is None or gpu.mem_percent is None for gpu in gpus):
        return CannotTell("this GPU reports neither spilled memory nor how busy its VRAM is")
    else:
        decoding = case.evidence.decode.enough
        cards = meters_of(case, case.evidence.decode if decoding else case.evidence.work)
        spill = next(filter(None, (_stalled(case, c, decoding=decoding) for c in cards)), None)
    if spill is None:
        return CLEAR
    evidence = [*spill.evidence]
    if case.footprint.memory.vram:
        evidence.append(advice.describe_usage("meant for VRAM", case.footprint.memory.vram))
    return Firing(spill.severity, spill.title, tuple(evidence), _fixes(case))


def _spilled(holding: Holding) -> int | None:
    if holding.gpu.card.unified:
        return None
    own = holding.process.spilled_bytes if holding.process else None
    return holding.gpu.spilled_bytes if own is None else own


def _in_gtt(case: Case, holdings: list[Holding]) -> _Spill | None:
    footprint = case.footprint
    spilled = sum(_spilled(holding) or 0 for holding in holdings)
    vram, ram = footprint.memory.vram, footprint.memory.ram
    # What the server keeps in RAM on purpose is pinned, and the driver counts that as GTT too.
    pinned = ram.total_bytes if ram else 0
    if ram and case.server.mapped:
        pinned -= ram.weight_bytes
    held = sum(holding.at_most_bytes or 0 for holding in footprint.holdings)
    missing = vram is not None and vram.total_bytes - held >= SPILLED_BYTES / 2
    full = any(_is_full(holding.gpu) for holding in holdings)
    own_figure = all(h.process and h.process.spilled_bytes is not None for h in holdings)
    plausible = missing or (full and (vram is None or own_figure))
    if spilled - pinned < SPILLED_BYTES or not plausible:
        return None
    evidence = (
        f"the driver maps {size(spilled)} of system RAM (GTT) for the GPU",
        *(advice.describe_vram(holding.gpu) for holding in holdings),
    )
    return _Spill(f"{size(spilled - pinned)} of GPU buffers spilled into system RAM", evidence)


def _is_full(gpu: Gpu) -> bool | None:
    free, total = free_bytes(gpu), gpu.vram_total_bytes
    return None if free is None or not total else free <= (1 - FULL_VRAM_SHARE) * total


def _stalled(case: Case, card: Meters, *, decoding: bool) -> _Spill | None:
    gpu, footprint = case.now.gpus[card.card.index], case.footprint
    full, sm, mem = _is_full(gpu), card.sm, card.mem
    if card.card.unified or full is False or sm is None or mem is None or sm < STALLED_SM_PERCENT:
        return None
    # Prefill with weights or the cache on the CPU waits for the bus by design: that is pcie-bound.
    on_cpu = footprint.placement and footprint.placement.cpu_weight_bytes
    if not decoding and (on_cpu or not footprint.settings.kv_on_gpu):
        return None
    if card.is_streamed_to(BUS_TRAFFIC_BYTES_PER_S):
        most_mem = STREAMED_DECODE_MEM_PERCENT if decoding else STALLED_MEM_PERCENT
    elif _waits_for_another_reason(case, card) or (card.rx and not (full and decoding)):
        return None
    else:
        most_mem = STALLED_DECODE_MEM_PERCENT if decoding and not card.rx else STALLED_MEM_PERCENT
    if mem > most_mem:
        return None
    evidence = [f"sm {sm:.0f}% with mem {mem:.0f}%: kernels run, but hardly read VRAM"]
    if card.rx:
        evidence.append(f"{throughput(mean(card.rx))} flows to the GPU over PCIe")
    evidence.append(advice.describe_vram(gpu))
    start = "VRAM is full and spills" if full else "VRAM seems to spill"
    title = f"{start} into system RAM: sm {sm:.0f}%, mem {mem:.0f}%"
    return _Spill(title, tuple(evidence), "critical" if full else "warning")


def _waits_for_another_reason(case: Case, card: Meters) -> bool:
    by_design = case.traits.fills_gpu or shares_layers(case)
    return by_design or card.at_idle_clocks or is_contended(case, card)


def _fixes(case: Case) -> tuple[Fix, ...]:
    fixes = []
    if planner := advice.Planner.of(case):
        options = [*planner.smaller_caches(planner.now), planner.best()]
        found = (planner.fix(each, "fits in VRAM") for each in options if each.gpu_layers != 0)
        fixes = [fix for fix in found if fix.flags]
    others = [process for processes in advice.competitors(case) for process in processes]
    if advice.held_by(others) >= advice.CONTENDED_BYTES:
        whom = advice.describe_process(max(others, key=lambda process: process.vram_bytes or 0))
        fixes.insert(1, Fix(f"close {whom} and reload"))
    if UNIFIED_MEMORY in (case.server.launch.environment or {}):
        fixes.insert(1, Fix("no longer allows the spill", env={UNIFIED_MEMORY: None}))
    return (*fixes, Fix("shorten the context, or put fewer layers on the GPU, until VRAM is left"))


RULE = Rule("driver-spill", "SPILL", judge)
