"""Sums up many Frames in one, and puts that into words."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from spilltop.diagnosis.frame import Frame, ServerFrame
from spilltop.diagnosis.frame.finding import SEVERITY_RANK, Finding, Verdict
from spilltop.diagnosis.rules.runner import ranked
from spilltop.diagnosis.text import plain, size, speed
from spilltop.output import lines


def sum_up(frames: Iterable[Frame]) -> Frame | None:
    """The last Frame, with every finding raised on the way, each at its gravest."""
    findings: dict[tuple[str, int | None], Finding] = {}
    verdicts: dict[str | None, Verdict] = {}
    last = last_with_server = None
    for last in frames:
        last_with_server = last if last.servers else last_with_server
        for finding in last.findings:
            known = findings.setdefault((finding.id, finding.pid), finding)
            if SEVERITY_RANK[finding.severity] >= SEVERITY_RANK[known.severity]:
                findings[finding.id, finding.pid] = finding
                if last.verdict.finding_id == finding.id:
                    verdicts[finding.id] = last.verdict
    last = last_with_server or last
    if last is None:
        return None
    ordered = ranked(list(findings.values()))
    verdict = next((verdicts[f.id] for f in ordered if f.id in verdicts), last.verdict)
    return replace(last, findings=ordered, verdict=verdict)


def has_warning(frame: Frame) -> bool:
    return any(finding.severity != "info" for finding in frame.findings)


def in_words(frame: Frame) -> str:
    return "\n".join(map(plain, _lines(frame)))


def _lines(frame: Frame) -> Iterator[str]:
    verdict = frame.verdict
    several = len(frame.servers) > 1
    named = next((f for f in frame.findings if f.title == verdict.title), None)
    yield f"{verdict.label}: {verdict.title}" + (
        f" [{lines.heading(named, several)}]" if named else ""
    )
    yield from (f"  - {line}" for line in verdict.evidence)
    if verdict.fix:
        yield f"  fix: {verdict.fix}"
    for finding in frame.findings:
        if finding is not named:
            yield from ("", *lines.describe(finding, several))
    yield ""
    for server in frame.servers:
        yield from _server_lines(server)
    for gpu in frame.gpus:
        facts = (f"GPU {gpu.index}: {gpu.name}", gpu.link, "simulated" if gpu.simulated else None)
        yield ", ".join(str(fact) for fact in facts if fact)
    by_reason = verdict.unchecked_by_reason
    wanting = [source for source in frame.sources if source.state not in ("ok", "waiting")]
    if by_reason or wanting:
        yield from ("", "not checked:")
        yield from (f"  {', '.join(rules)}: {reason}" for reason, rules in by_reason.items())
        for source in wanting:
            yield f"  {source.name}: {source.detail}" + (
                f" ({source.remedy})" if source.remedy else ""
            )


def _server_lines(server: ServerFrame) -> Iterator[str]:
    facts = (
        server.program,
        server.pid and f"pid {server.pid}",
        server.address,
        " ".join(filter(None, (server.model, server.quant))),
        server.context_tokens and f"context {server.context_tokens}",
    )
    yield ", ".join(str(fact) for fact in facts if fact)
    yield f"  phase: {server.phase}{' (inferred)' if server.phase_inferred else ''}"
    if speeds := server.recent_tokens_per_s:
        yield "  speed: " + ", ".join(f"{phase} {speed(v)} tok/s" for phase, v in speeds.items())
    if (placement := server.placement) and placement.gpu_layers is not None:
        on_cpu, total = placement.cpu_weight_bytes, placement.total_layers or "its"
        yield (
            f"  placement: {placement.gpu_layers} of {total} layers on the GPU"
            + (f", {size(on_cpu)} of weights on the CPU" if on_cpu else "")
            + f" ({'estimated ' if placement.estimate else ''}from the {placement.source})"
        )
    for phase, profile in server.profiles.items():
        yield f"  hotspots in {phase.replace('unknown', 'all work')}: {profile.summary}"
