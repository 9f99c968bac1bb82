"""The server works, but its GPUs mostly wait. The hot symbols say for what."""

from spilltop.diagnosis.case import Case
from spilltop.diagnosis.frame import PhaseProfile, Severity
from spilltop.diagnosis.rules.base import (
    CLEAR,
    TOO_LITTLE_WORK,
    Answer,
    CannotTell,
    Firing,
    Fix,
    Rule,
)
from spilltop.diagnosis.rules.gpu_meters import meters_of, total
from spilltop.diagnosis.text import size

# Summed over the GPUs. Healthy decode with a small model still has sm above 60%.
BUSY_SM_PERCENT = 50
BUSY_MEM_PERCENT = 40
# A reading that spans a request's start or end is low too, so one high reading acquits.
LOW_READINGS = 3
SAMPLING_SHARE = 0.3
WAITING_SHARE = 0.6
FEWEST_SAMPLES = 10
DEFAULT_UBATCH = 512

_Cause = tuple[Severity, str, tuple[Fix, ...]]


def judge(case: Case) -> Answer:
    if not _relies_on_gpus(case):
        return None
    if not case.evidence.work.enough:
        return TOO_LITTLE_WORK
    cards = meters_of(case, case.evidence.work)
    recent = [card.values(lambda gpu: gpu.sm_percent)[-LOW_READINGS:] for card in cards]
    if not recent or not all(recent) or len(cards) < len(case.gpus):
        return CannotTell("the GPU's load is not reported")
    if max(map(sum, zip(*recent, strict=False))) >= BUSY_SM_PERCENT:
        return CLEAR
    sm, mem = total([card.sm for card in cards]) or 0, total([card.mem for card in cards]) or 0
    if sm >= BUSY_SM_PERCENT or mem >= BUSY_MEM_PERCENT or any(card.loading for card in cards):
        return CLEAR
    profile = _profile(case)
    severity, why, fixes = _cause(case, profile)
    evidence = [str(card) for card in cards]
    if profile:
        top = profile.hotspots[0]
        evidence += [profile.summary, f"the hottest symbol is {top.symbol} ({top.share:.0%})"]
    subject = "The GPU is" if len(cards) == 1 else "The GPUs are"
    return Firing(
        severity, f"{subject} idle {100 - sm:.0f}% of the time{why}", tuple(evidence), fixes
    )


def _relies_on_gpus(case: Case) -> bool:
    footprint, launch = case.footprint, case.server.launch
    if not case.gpus or footprint.backend == "CPU" or "--rpc" in launch.flags:
        return False
    listed = any(holding.process for holding in footprint.holdings)
    return launch.pid is None or footprint.gpu_in_use or listed


def _profile(case: Case) -> PhaseProfile | None:
    phase = case.evidence.work.moments[-1].phase
    profile = case.profiles.get(phase if phase == "prefill" or phase == "decode" else "unknown")
    return profile if profile and profile.hotspots and profile.samples >= FEWEST_SAMPLES else None


def _cause(case: Case, profile: PhaseProfile | None) -> _Cause:
    shares = profile.class_shares if profile else {}
    placement, ubatch = case.footprint.placement, case.footprint.settings.ubatch
    if shares.get("sampling", 0) >= SAMPLING_SHARE:
        return "warning", ", waiting for sampling on the CPU", _sampling_fixes(profile)
    if placement and placement.cpu_weight_bytes:  # by design; partial-offload judges the design
        why = f", as the CPU holds {size(placement.cpu_weight_bytes)} of weights"
        return "info", why, (Fix("only fewer weights on the CPU, or faster RAM, changes that"),)
    if case.evidence.work.moments[-1].phase == "prefill" and ubatch < DEFAULT_UBATCH:
        batch = max(case.footprint.settings.batch, DEFAULT_UBATCH)
        flags: dict[str, str | int] = {"--ubatch-size": DEFAULT_UBATCH, "--batch-size": batch}
        fixes = (Fix("gives it more at a time", flags), Fix("raise the batch size"))
        return "warning", f", fed {ubatch} tokens at a time", fixes
    if shares.get("gpu-wait", 0) >= WAITING_SHARE:
        fix = Fix("one request cannot fill this GPU; parallel requests come almost free")
        return "info", ", between kernels that are too small", (fix,)
    if shares.get("barrier", 0) >= WAITING_SHARE and placement:
        fixes = (
            Fix("is enough with every layer on the GPU", {"--threads": 1}),
            Fix("use fewer threads"),
        )
        return "warning", ", as CPU threads wait for each other", fixes
    suspects = "" if placement else "layers left on the CPU, "
    fix = Fix(f"look for {suspects}a grammar, top_k 0 or a busy CPU; hot symbols tell which")
    return "warning", ": something else holds it up", (fix,)


def _sampling_fixes(profile: PhaseProfile | None) -> tuple[Fix, ...]:
    if profile and any("grammar" in hotspot.symbol for hotspot in profile.hotspots[:3]):
        return (Fix("simplify the request's grammar or JSON schema, or drop it"),)
    return (
        Fix("spares sorting the whole vocabulary, unless requests override it", {"--top-k": 40}),
        Fix("send top_k 40 in requests, and turn off penalties and DRY that you do not need"),
    )


RULE = Rule(
    "gpu-starved",
    "STARVED",
    judge,
    symptom_of=(
        "gpu-lost",
        "thrashing",
        "cpu-fallback",
        "driver-spill",
        "pcie-bound",
        "partial-offload",
        "op-on-cpu",
        "cpu-quota",
        "cpu-contention",
        "threads-oversubscribed",
        "pcie-link",
        "small-batch",
    ),
)
