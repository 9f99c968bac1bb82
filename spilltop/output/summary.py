"""Sums up many Frames in one, and puts that into words."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from spilltop.diagnosis.frame import Frame, ServerFrame
from spilltop.diagnosis.frame.comparison import Comparison
from spilltop.diagnosis.frame.finding import SEVERITY_RANK, Finding, Verdict
from spilltop.diagnosis.rules.runner import ranked
from spilltop.diagnosis.runs.crash_findings import LABELS as CRASHES
from spilltop.diagnosis.speed.words import describe_parts, describe_range
from spilltop.diagnosis.text import plain, setting, size, speed
from spilltop.output import lines


class _Seen(NamedTuple):
    """A finding at its gravest."""

    finding: Finding
    server: ServerFrame | None
    verdict: Verdict | None
    """The one that it led, if it did."""


def sum_up(frames: Iterable[Frame]) -> Frame | None:
    """The last Frame, with the findings raised on the way that no restart has made obsolete."""
    seen: dict[tuple[str, str | None], _Seen] = {}
    servers: dict[str, ServerFrame] = {}
    last = last_with_server = None
    for last in frames:
        last_with_server = last if last.servers else last_with_server
        servers |= {server.id: server for server in last.servers}
        for finding in last.findings:
            server = last.server_of(finding)
            key = finding.id, server.id if server else None
            # A crash leads the Frame, but is not in its server's own verdict.
            verdict = last.verdict if finding.id in CRASHES else (server or last).verdict
            seen[key] = _graver(seen.get(key), finding, server, verdict)
    last = last_with_server or last
    if last is None:
        return None
    standing = [kept for each in seen.values() if (kept := _as_of_now(each, servers))]
    findings = ranked([each.finding for each in standing])
    verdicts = {(each.finding.id, each.finding.pid): each.verdict for each in standing}
    led = (verdicts[finding.id, finding.pid] for finding in findings)
    shown = [*last.servers, *(each.server for each in standing if each.server)]
    return replace(
        last,
        verdict=next(filter(None, led), last.verdict),
        servers=tuple({server.id: server for server in shown}.values()),
        findings=findings,
    )


def _graver(
    known: _Seen | None, finding: Finding, server: ServerFrame | None, verdict: Verdict
) -> _Seen:
    led = verdict if verdict.finding_id == finding.id else None
    if known is None or known.finding.pid != finding.pid:
        return _Seen(finding, server, led)
    if SEVERITY_RANK[finding.severity] < SEVERITY_RANK[known.finding.severity]:
        return known
    return _Seen(finding, server, led or known.verdict)


def _as_of_now(seen: _Seen, servers: dict[str, ServerFrame]) -> _Seen | None:
    """A finding outlives a restart only until other settings, or a new verdict, supersede it."""
    if seen.server is None:
        return seen
    then, now = seen.server, servers[seen.server.id]
    if now.pid != then.pid and (now.verdict.level != "waiting" or _is_set_up_anew(then, now)):
        return None
    if now.pid is None and seen.finding.id not in CRASHES and _has_other_values(then, now):
        return None  # a saved log has no pids, and tells a run's flags only in part
    return _Seen(replace(seen.finding, pid=now.pid), now, seen.verdict)


def _is_set_up_anew(then: ServerFrame, now: ServerFrame) -> bool:
    other_flags = then.flags | {"--port": ""} != now.flags | {"--port": ""}
    return other_flags or bool(now.comparison and now.comparison.changed_flags)


def _has_other_values(then: ServerFrame, now: ServerFrame) -> bool:
    shared = (then.flags.keys() & now.flags.keys()) - {"--port"}
    return any(then.flags[name] != now.flags[name] for name in shared)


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
    if named:
        yield from lines.describe_steps(named)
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
    if rated := describe_range(server.speed):
        yield f"  decode: {rated}"
    if parts := describe_parts(server.speed):
        yield f"  a token takes {parts}"
    if (placement := server.placement) and placement.gpu_layers is not None:
        on_cpu, total = placement.cpu_weight_bytes, placement.total_layers or "its"
        yield (
            f"  placement: {placement.gpu_layers} of {total} layers on the GPU"
            + (f", {size(on_cpu)} of weights on the CPU" if on_cpu else "")
            + f" ({'estimated ' if placement.estimate else ''}from the {placement.source})"
        )
    for phase, profile in server.profiles.items():
        yield f"  hotspots in {phase.replace('unknown', 'all work')}: {profile.summary}"
    if server.comparison:
        yield f"  since the restart: {', '.join(_changes(server.comparison)) or 'same flags'}"


def _changes(comparison: Comparison) -> Iterator[str]:
    for name, (before, after) in comparison.changed_flags.items():
        yield f"{name} {setting(before)} to {setting(after)}"
    for phase, measure in (
        ("prefill", comparison.prefill_tokens_per_s),
        ("decode", comparison.decode_tokens_per_s),
    ):
        if measure.before and measure.after:
            yield f"{phase} {speed(measure.before)} to {speed(measure.after)} tok/s"
    if predicted := comparison.predicted_decode_tokens_per_s:
        yield f"predicted {speed(predicted)} tok/s"
