"""Prefill waits for the bus: for each micro-batch, the weights on the CPU are sent to the GPU."""

from spilltop.diagnosis.case import Case
from spilltop.diagnosis.frame import Severity
from spilltop.diagnosis.memory.plan import larger_ubatch
from spilltop.diagnosis.rules import driver_spill
from spilltop.diagnosis.rules.base import (
    CLEAR,
    TOO_LITTLE_WORK,
    Answer,
    CannotTell,
    Firing,
    Fix,
    Rule,
)
from spilltop.diagnosis.rules.gpu_meters import Meters, longest_prefill, mean, meters_of
from spilltop.diagnosis.text import size, speed, throughput

# Embeddings and masks take a few hundred MB/s. Only weights take more, or much of a narrow link.
STREAM_BYTES_PER_S = 2e9
STREAM_LINK_SHARE = 0.4
STREAM_RX_PER_TX = 2  # Weights go one way. GPUs that share a layer talk in both.
BUSY_MEM_PERCENT = 35
# A GPU this busy is not kept waiting, unless the link is nearly full as well.
BUSY_SM_PERCENT = 85
FULL_LINK_SHARE = 0.5
FULL_UNKNOWN_LINK_BYTES_PER_S = 8e9

LARGE_UBATCH = 4096  # From here on, little is left to gain.
# llama.cpp sends the weights for a batch of 32. Up to about this many, the CPU is done sooner.
SHORT_PROMPT_TOKENS = 256
SHORT_PROMPT_FIX = f"set GGML_OP_OFFLOAD_MIN_BATCH={SHORT_PROMPT_TOKENS}"
CPU_PREFILL_PER_DECODE = 2  # The least that the CPU alone would reach.


def judge(case: Case) -> Answer:
    if all(gpu.card.unified for gpu in case.gpus):
        return None
    placement, evidence = case.footprint.placement, case.evidence
    if placement and placement.cpu_weight_bytes == 0 and not placement.estimate:
        return CLEAR
    phased = bool(evidence.prefill.moments or evidence.decode.moments)
    window = evidence.prefill if phased else evidence.work
    if not window.enough:
        return CannotTell("too little prefill seen yet") if phased else TOO_LITTLE_WORK
    cards = [card for card in meters_of(case, window) if card.rx]
    if not cards:
        return CannotTell("PCIe traffic is not reported")
    card = max(cards, key=lambda card: mean(card.rx))
    if not _streams(card) or not _waits(card) or (not phased and _looks_otherwise(card)):
        return CLEAR
    severity, fixes = _advice(case)
    subject = "Prefill" if phased else "The GPU"
    title = f"{subject} waits for weights crossing PCIe at {throughput(mean(card.rx))}"
    return Firing(severity, title, _evidence(case, card, phased), fixes)


def _capacity(card: Meters) -> float | None:
    return max(card.values(lambda gpu: gpu.link.bytes_per_s if gpu.link else None), default=None)


def _streams(card: Meters) -> bool:
    rx, capacity = card.rx, _capacity(card)
    least = (
        min(STREAM_BYTES_PER_S, STREAM_LINK_SHARE * capacity) if capacity else STREAM_BYTES_PER_S
    )
    # One burst is a cache being restored.
    lasting = sum(value >= least for value in rx) >= min(2, len(rx))
    return lasting and mean(rx) >= max(least, STREAM_RX_PER_TX * mean(card.tx))


def _waits(card: Meters) -> bool:
    capacity = _capacity(card)
    full = FULL_LINK_SHARE * capacity if capacity else FULL_UNKNOWN_LINK_BYTES_PER_S
    has_time = (card.sm or 0) < BUSY_SM_PERCENT or mean(card.rx) >= full
    return has_time and (card.mem or 0) < BUSY_MEM_PERCENT


def _looks_otherwise(card: Meters) -> bool:
    """With no phase to go by, a model's load and a driver's spill also fill the bus."""
    sm, mem = card.sm or 0, card.mem or 0
    spills = sm >= driver_spill.STALLED_SM_PERCENT and mem <= driver_spill.STALLED_MEM_PERCENT
    return spills or card.loading


def _evidence(case: Case, card: Meters, phased: bool) -> tuple[str, ...]:
    rx, placement = mean(card.rx), case.footprint.placement
    share = f", {rx / capacity:.0%} of the link" if (capacity := _capacity(card)) else ""
    lines = [f"{card}, receiving {throughput(rx)} (peak {throughput(max(card.rx))}){share}"]
    if placement and placement.cpu_weight_bytes:
        weights, ubatch = size(placement.cpu_weight_bytes), case.footprint.settings.ubatch
        lines.append(f"up to {weights} of weights on the CPU are sent again every {ubatch} tokens")
    else:
        lines.append("in prefill, weights left on the CPU are sent again for each micro-batch")
    if tokens_per_s := case.recent_tokens_per_s.get("prefill"):
        lines.append(f"prefill runs at {speed(tokens_per_s)} tok/s")
    if not phased:
        lines.append("the phase is not known: a model that is loading looks the same")
    return tuple(lines)


def _advice(case: Case) -> tuple[Severity, tuple[Fix, ...]]:
    footprint, tokens = case.footprint, longest_prefill(case)
    if tokens is not None and tokens < SHORT_PROMPT_TOKENS:
        prefill, decode = (
            case.recent_tokens_per_s.get("prefill"),
            case.recent_tokens_per_s.get("decode"),
        )
        fast_enough = prefill and decode and prefill >= CPU_PREFILL_PER_DECODE * decode
        fix = Fix(f"{SHORT_PROMPT_FIX}, so that the CPU prefills these {tokens} tokens itself")
        return "info" if fast_enough else "warning", (fix,)
    ubatch, flags = footprint.settings.ubatch, larger_ubatch(footprint)
    caveat = ""
    if not (footprint.split and footprint.room) and ubatch < LARGE_UBATCH:
        flags = {"--ubatch-size": LARGE_UBATCH, "--batch-size": LARGE_UBATCH}
        caveat = " (if VRAM runs out, keep more on the CPU with --n-cpu-moe or -ngl)"
    elif flags and "--n-cpu-moe" not in flags and footprint.settings.n_cpu_moe:
        caveat = " (the present --n-cpu-moe leaves room for it)"
    fixes = [Fix(f"sends the weights less often{caveat}", flags)] if flags else []
    if tokens is None:
        fixes.append(Fix(f"if prompts are short, {SHORT_PROMPT_FIX}"))
    fixes.append(Fix("a smaller quant, or more VRAM, leaves less to send"))
    return "warning" if flags and ubatch < LARGE_UBATCH else "info", tuple(fixes)


RULE = Rule(
    "pcie-bound", "PCIE BOUND", judge, symptom_of=("thrashing", "driver-spill", "partial-offload")
)
