"""The top line of the screen: the root cause, or else what bounds the speed."""

from collections.abc import Sequence

from msgspec.structs import replace

from spilltop.diagnosis.frame.finding import Finding, Verdict
from spilltop.diagnosis.rules.case import Case
from spilltop.diagnosis.rules.gpu_meters import GpuLoad, load_of, meters_of, shares_layers
from spilltop.diagnosis.rules.runner import RuleRunner
from spilltop.diagnosis.rules.workload import share_of
from spilltop.diagnosis.text import size, speed, throughput

BUSY_PERCENT = 60  # a meter above this is what the phase waits for
CPU_BOUND_WEIGHT_SHARE = 0.1  # RAM is some ten times slower than VRAM, so a tenth rivals the rest
MEMORY_BOUND_SHARE = 0.5  # of the ceiling; half of that will do where mem agrees
MOSTLY_SHARE = 0.5

_Bound = tuple[str, ...]
"""A title, then its proof."""

NO_SERVER = Verdict(
    "waiting",
    "WAITING",
    "No llama-server, Ollama or vLLM is running",
    fix="start one and it shows up here, or try `spilltop demo`",
)


def verdict(
    case: Case, findings: Sequence[Finding], runner: RuleRunner, idle_s: float | None
) -> Verdict:
    bound = _bound(case)
    cause = findings[0] if findings else None
    if case.server.state == "unreachable" and case.phase == "unknown":
        chosen = Verdict("waiting", "NO ANSWER", "The server does not answer")
    # Of the notes, only the best placement that the machine allows says what bounds the speed.
    elif cause is None or (cause.severity == "info" and cause.id != "partial-offload"):
        chosen = bound or _no_work_yet(case)
    else:
        chosen = verdict_of(cause, runner.label(cause))
        if bound and cause.severity == "info":
            chosen = replace(chosen, evidence=(*chosen.evidence, bound.title))
    return replace(chosen, age_s=idle_s, checked=runner.checked, unchecked=runner.unchecked)


def verdict_of(finding: Finding, label: str) -> Verdict:
    return Verdict(
        finding.severity, label, finding.title, finding.evidence, finding.fix, finding.id
    )


def _no_work_yet(case: Case) -> Verdict:
    state = case.server.state
    if case.host is None and state is None:
        return Verdict("waiting", "NO VERDICT", "The log has shown too little GPU work to judge")
    if case.phase == "loading":
        return Verdict("waiting", "LOADING", "The model is loading")
    if state == "empty":
        return Verdict("waiting", "NO MODEL", "No model is loaded; the next request loads one")
    if state == "sleeping":
        return Verdict("waiting", "ASLEEP", "The model is asleep; the next request wakes it")
    if state == "connecting":
        return Verdict("waiting", "CONNECTING", "Found a server; waiting for its first answer")
    if state == "locked" and case.phase == "unknown":
        return Verdict("waiting", "LOCKED", "The server wants a key", fix="pass --api-key")
    if case.phase == "idle" and (case.evidence.work.moments or case.requests):
        return Verdict("waiting", "READY", "Nothing wrong so far; a longer request would tell more")
    if case.phase == "idle":
        return Verdict(
            "waiting", "READY", "Nothing wrong at rest; send a prompt to judge the speed"
        )
    return Verdict("waiting", "WATCHING", "Nothing wrong so far; gathering evidence")


def _bound(case: Case) -> Verdict | None:
    evidence = case.evidence
    if not evidence.work.enough or case.phase == "loading":
        return None
    if evidence.decode.moments and (case.phase != "prefill" or not evidence.prefill.moments):
        window, explain = evidence.decode, _decode_bound
    elif evidence.prefill.moments:
        window, explain = evidence.prefill, _prefill_bound
    else:
        window, explain = evidence.work, _work_bound
    cards = meters_of(case, window)
    title, *proof = explain(case, load_of(case, cards))
    proof += [str(card) for card in cards if card.sm is not None]
    if (cpus := window.median(lambda moment: moment.cpu.cpus_used)) is not None:
        proof.append(f"the server uses {cpus:.1f} CPUs")
    return Verdict("ok", "HEALTHY", title, tuple(proof))


def _is_busy(percent: float | None) -> bool:
    return (percent or 0) >= BUSY_PERCENT


def _decode_bound(case: Case, load: GpuLoad) -> _Bound:
    request = next((r for r in reversed(case.requests) if r.decode_tokens_per_s), None)
    # One request's speed, not the sum: slots that decode together share each read of the weights.
    tokens_per_s = (
        request.decode_tokens_per_s if request else case.recent_tokens_per_s.get("decode")
    )
    context_tokens = request.context_used_tokens if request else None
    active = case.footprint.active_bytes(context_tokens or 0)
    reads = "each token reads" if context_tokens else "besides the KV cache, each token reads"
    if active and tokens_per_s and sum(active):
        gpu_bytes, cpu_bytes = active
        often = f"{speed(tokens_per_s)} times a second"
        if cpu_bytes >= CPU_BOUND_WEIGHT_SHARE * sum(active):
            reading = throughput(cpu_bytes * tokens_per_s)
            title = f"Decode is bound by the CPU, which reads weights at {reading}"
            if (attention := share_of(case.profiles.get("decode"), "attention")) >= MOSTLY_SHARE:
                title = f"Decode is bound by the CPU, {attention:.0%} in attention over the context"
            return title, f"{reads} {size(cpu_bytes)} from RAM, {often}"
        if bandwidth := _bandwidth(case):
            proof = f"{reads} {size(gpu_bytes)}, and the GPU reads {throughput(bandwidth)}"
            return _against_ceiling(tokens_per_s, bandwidth / gpu_bytes, load), proof
        if _is_busy(load.sm if load.mem is None else load.mem):
            title = f"Decode is memory-bound, reading {throughput(gpu_bytes * tokens_per_s)}"
            return title, f"{reads} {size(gpu_bytes)}, {often}"
    if _is_busy(load.mem):
        return ("Decode is bound by the GPU's memory bandwidth, as it should be",)
    if _is_busy(load.sm):
        return ("Decode keeps the GPU busy",)
    pace = f" at {speed(tokens_per_s)} tok/s" if tokens_per_s else ""
    return (f"Decode runs{pace}, and no check found a fault",)


def _bandwidth(case: Case) -> float | None:
    """GPUs that take turns each read their own part at their own speed."""
    holdings = case.footprint.holdings
    speeds = [holding.gpu.card.bandwidth_bytes_per_s or 0 for holding in holdings]
    if not speeds or not all(speeds):
        return None
    if shares_layers(case):
        return sum(speeds)
    parts = [holding.at_most_bytes or 1 for holding in holdings]
    return sum(parts) / sum(part / each for part, each in zip(parts, speeds, strict=True))


def _against_ceiling(tokens_per_s: float, ceiling: float, load: GpuLoad) -> str:
    share, limit = tokens_per_s / ceiling, f"this GPU's {speed(ceiling)} tok/s ceiling"
    if share > 1:  # only several tokens to a read of the weights can do that
        return f"Decode beats {limit}, as drafting can"
    bound = share >= MEMORY_BOUND_SHARE / (2 if _is_busy(load.mem) else 1)
    return f"Decode {'is memory-bound,' if bound else 'runs'} at {share:.0%} of {limit}"


def _prefill_bound(case: Case, load: GpuLoad) -> _Bound:
    if _is_busy(load.sm):
        return ("Prefill is bound by the GPU's compute, as it should be",)
    if case.footprint.backend == "CPU":
        return ("Prefill is bound by the CPU's compute",)
    return ("Prefill runs, and no check found a fault",)


def _work_bound(case: Case, load: GpuLoad) -> _Bound:
    if _is_busy(load.mem):
        return ("The work is bound by the GPU's memory bandwidth, as decode is",)
    if _is_busy(load.sm):
        return ("The work keeps the GPU busy",)
    return ("No check found a fault in the work seen",)
