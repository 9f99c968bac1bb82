"""The top line of the screen: the root cause, or else what bounds the speed."""

from collections.abc import Sequence

from msgspec.structs import replace

from spilltop.diagnosis.case import Case
from spilltop.diagnosis.findings import FindingBoard
from spilltop.diagnosis.frame import Finding, Verdict
from spilltop.diagnosis.moment import Window
from spilltop.diagnosis.text import size, speed, throughput

BUSY_PERCENT = 60  # a meter above this is what the phase waits for
CPU_BOUND_WEIGHT_SHARE = 0.1  # RAM is some ten times slower than VRAM, so a tenth rivals the rest

NO_SERVER = Verdict(
    "waiting",
    "WAITING",
    "No llama-server, Ollama or vLLM is running",
    fix="start one and it shows up here, or try `spilltop demo`",
)


def verdict(
    case: Case, findings: Sequence[Finding], board: FindingBoard, idle_s: float | None
) -> Verdict:
    bound = _bound(case)
    cause = findings[0] if findings else None
    # Of the notes, only the best placement that the machine allows says what bounds the speed.
    if cause is None or (cause.severity == "info" and cause.id != "partial-offload"):
        chosen = bound or _no_work_yet(case)
    else:
        chosen = verdict_of(cause, board.label(cause))
        if bound and cause.severity == "info":
            chosen = replace(chosen, evidence=(*chosen.evidence, bound.title))
    return replace(chosen, age_s=idle_s, checked=board.checked, unchecked=board.unchecked)


def verdict_of(finding: Finding, label: str) -> Verdict:
    return Verdict(
        finding.severity, label, finding.title, finding.evidence, finding.fix, finding.id
    )


def _no_work_yet(case: Case) -> Verdict:
    state = case.server.api.state if case.server.api else None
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
    if state == "unreachable" and case.phase == "unknown":
        return Verdict("waiting", "NO ANSWER", "The server does not answer")
    if state == "locked" and case.phase == "unknown":
        return Verdict("waiting", "LOCKED", "The server wants a key", fix="pass --api-key")
    if case.phase == "idle":
        return Verdict(
            "waiting", "READY", "Nothing wrong at rest; send a prompt to judge the speed"
        )
    return Verdict("waiting", "WATCHING", "Nothing wrong so far; gathering evidence")


def _bound(case: Case) -> Verdict | None:
    evidence = case.evidence
    if not evidence.work.enough:
        return None
    if evidence.decode.moments and (case.phase != "prefill" or not evidence.prefill.moments):
        title, proof = _decode_bound(case, evidence.decode)
    elif evidence.prefill.moments:
        title, proof = _prefill_bound(case, evidence.prefill)
    else:
        title, proof = _work_bound(case, evidence.work)
    return Verdict("ok", "HEALTHY", title, proof)


def _decode_bound(case: Case, window: Window) -> tuple[str, tuple[str, ...]]:
    sm, mem, meters = _meters(case, window)
    request = next((r for r in reversed(case.requests) if r.decode_tokens_per_s), None)
    # One request's speed, not the sum: slots that decode together share each read of the weights.
    tokens_per_s = (
        request.decode_tokens_per_s if request else case.recent_tokens_per_s.get("decode")
    )
    active = case.footprint.active_bytes((request and request.context_used_tokens) or 0)
    if active and tokens_per_s and sum(active):
        gpu_bytes, cpu_bytes = active
        if cpu_bytes >= CPU_BOUND_WEIGHT_SHARE * sum(active):
            reading = throughput(cpu_bytes * tokens_per_s)
            proof = (
                f"each token reads {size(cpu_bytes)} from RAM, {speed(tokens_per_s)} times a second"
            )
            return f"Decode is bound by the CPU, which reads weights at {reading}", (proof, *meters)
        bandwidths = [gpu.card.bandwidth_bytes_per_s or 0 for gpu in case.gpus]
        if bandwidths and all(bandwidths):
            # The GPUs of a layer split take turns, so their bandwidths do not add up.
            bandwidth = len(bandwidths) / sum(1 / each for each in bandwidths)
            ceiling = bandwidth / gpu_bytes
            share = tokens_per_s / ceiling
            proof = f"each token reads {size(gpu_bytes)}, and the GPU reads {throughput(bandwidth)}"
            kind = (
                "is memory-bound, at" if share >= 0.5 or (mem or 0) >= BUSY_PERCENT else "runs at"
            )
            title = f"Decode {kind} {share:.0%} of this GPU's {speed(ceiling)} tok/s ceiling"
            return title, (proof, *meters)
    if mem is not None and mem >= BUSY_PERCENT:
        return "Decode is bound by the GPU's memory bandwidth, as it should be", meters
    if sm is not None and sm >= BUSY_PERCENT:
        return "Decode keeps the GPU busy", meters
    pace = f" at {speed(tokens_per_s)} tok/s" if tokens_per_s else ""
    return f"Decode runs{pace}, and no check found a fault", meters


def _prefill_bound(case: Case, window: Window) -> tuple[str, tuple[str, ...]]:
    sm, _, meters = _meters(case, window)
    if sm is not None and sm >= BUSY_PERCENT:
        return "Prefill is bound by the GPU's compute, as it should be", meters
    if case.footprint.backend == "CPU":
        return "Prefill is bound by the CPU's compute", meters
    return "Prefill runs, and no check found a fault", meters


def _work_bound(case: Case, window: Window) -> tuple[str, tuple[str, ...]]:
    sm, mem, meters = _meters(case, window)
    if mem is not None and mem >= BUSY_PERCENT:
        return "The work is bound by the GPU's memory bandwidth, as decode is", meters
    if sm is not None and sm >= BUSY_PERCENT:
        return "The work keeps the GPU busy", meters
    return "No check found a fault in the work seen", meters


def _meters(case: Case, window: Window) -> tuple[float | None, float | None, tuple[str, ...]]:
    """sm and mem, summed since the GPUs of a layer split take turns, and the meters in words."""
    sm_total = mem_total = None
    lines = []
    for gpu in case.gpus:
        index = gpu.card.index
        sm = window.gpu_median(index, lambda gpu: gpu.sm_percent)
        mem = window.gpu_median(index, lambda gpu: gpu.mem_percent)
        if sm is not None:
            sm_total = (sm_total or 0) + sm
            lines.append(
                f"GPU {index}: sm {sm:.0f}%" + ("" if mem is None else f", mem {mem:.0f}%")
            )
        if mem is not None:
            mem_total = (mem_total or 0) + mem
    if (cpus := window.median(lambda moment: moment.cpu.cpus_used)) is not None:
        lines.append(f"the server uses {cpus:.1f} CPUs")
    return sm_total, mem_total, tuple(lines)
