"""The report to paste in a bug tracker, in GitHub's Markdown."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence

from spilltop import __version__
from spilltop.diagnosis import text
from spilltop.diagnosis.frame import Frame, ServerFrame
from spilltop.diagnosis.frame.comparison import Comparison
from spilltop.diagnosis.frame.cpu import PhaseProfile
from spilltop.diagnosis.frame.finding import Finding
from spilltop.diagnosis.frame.machine import GpuFrame, HostFrame, PagingRates, Pressure
from spilltop.diagnosis.frame.memory import Placement, Usage
from spilltop.diagnosis.frame.request import Request
from spilltop.output.lines import fix_steps
from spilltop.output.redaction import REDACTED, code, is_secret, prose, redacted, table_row
from spilltop.probes.readings.system import Resource

UNKNOWN = "?"
HOTSPOTS_SHOWN = 8
REQUESTS_SHOWN = 5


def report(frame: Frame) -> str:
    blocks = [f"## spilltop {__version__} report", *_verdict(frame)]
    for finding in frame.findings:
        blocks += _finding(finding, name_server=len(frame.servers) > 1)
    for server in frame.servers:
        blocks += _server(server)
    blocks += _section("### Hardware", _facts("Part", _hardware(frame)))
    blocks += _section("### Not measured", _bullets(_gaps(frame)))
    blocks.append(f"`{UNKNOWN}` is a value that could not be read.")
    return "\n\n".join(filter(None, blocks)) + "\n"


def _verdict(frame: Frame) -> Iterator[str]:
    verdict = frame.verdict
    if any(gpu.simulated for gpu in frame.gpus):
        yield "> **The GPU readings are simulated**, and so is whatever rests on them."
    age = "" if verdict.age_s is None else f" (as of {text.duration(verdict.age_s)} ago)"
    yield f"**Verdict:** {prose(f'{verdict.label}: {verdict.title}{age}')}"
    if all(finding.id != verdict.finding_id for finding in frame.findings):
        yield _evidence(verdict.evidence, verdict.fix, {})


def _finding(finding: Finding, name_server: bool) -> Iterator[str]:
    owner = f", pid {finding.pid}" if name_server and finding.pid else ""
    cause = f", caused by {code(finding.caused_by)}" if finding.caused_by else ""
    yield f"### {finding.severity.capitalize()}: {code(finding.id)}{owner}{cause}"
    yield prose(finding.title)
    yield _evidence(finding.evidence, finding.fix, fix_steps(finding))


def _evidence(lines: Iterable[str], fix: str, steps: dict[str, str]) -> str:
    apply = "; ".join(f"{verb} {code(what)}" for verb, what in steps.items())
    advice = (fix and f"**Fix:** {prose(fix)}", apply and f"**Apply:** {apply}")
    return _bullets([*map(prose, lines), *advice])


def _server(server: ServerFrame) -> Iterator[str]:
    yield f"### Server: {prose(server.kind)}" + (f", pid {server.pid}" if server.pid else "")
    memory, cpu = server.memory, server.cpu
    yield _facts(
        "Fact",
        {
            "Runtime": f"{code(server.program or server.kind)}, version {_name(server.version)}",
            "Model": f"{_name(server.model)}, quant {_name(server.quant)}",
            "Backend": _name(server.backend),
            "Flags": _flags(server.flags),
            "Context": _known(("{:,} tokens", server.context_tokens), ("slots: {}", server.slots)),
            "Placement": _placement(server.placement) if server.placement else UNKNOWN,
            "VRAM": _usage(memory.vram, memory.estimate),
            "RAM": _usage(memory.ram, memory.estimate),
            "Memory held": _known(
                ("{} of VRAM", _size(memory.vram_held_bytes)),
                ("{} resident", _size(memory.resident_bytes)),
                ("{} swapped", _size(memory.swapped_bytes)),
                ("limit {}", _size(memory.limit_bytes)),
                ("{:.0%} of the mapped model in RAM", memory.model_resident_share),
                ("Ollama claims {:.0%} GPU", memory.claimed_gpu_share),
            ),
            "Phase": server.phase + (" (inferred)" if server.phase_inferred else ""),
            "Prefill": _speed(
                server.prefill_tokens_per_s, server.recent_tokens_per_s.get("prefill")
            ),
            "Decode": _speed(server.decode_tokens_per_s, server.recent_tokens_per_s.get("decode")),
            "CPU": _known(
                ("{:.1f} used", cpu.cpus_used),
                ("{:g} allowed", cpu.cpus_allowed),
                ("{:.1f} waiting", cpu.cpus_waiting),
                ("{:.0f} major faults/s", cpu.major_faults_per_s),
                ("disk reads {}", _rate(cpu.disk_read_bytes_per_s)),
                ("IPC {:.2f}", cpu.instructions_per_cycle),
                ("{:.0f}% backend idle", cpu.backend_stall_percent),
            ),
            "Its cgroup's pressure": _pressure(server.pressure),
            "Its cgroup's paging": _paging(server.paging),
        },
    )
    yield from _section("#### Latest requests", _requests(server.requests[-REQUESTS_SHOWN:]))
    for phase, profile in server.profiles.items():
        if phase != "unknown" or len(server.profiles) == 1:
            yield from _hotspots(phase, profile)
    if server.comparison:
        yield from _section("#### Since the restart", _comparison(server.comparison))


def _flags(flags: dict[str, str]) -> str:
    def shown(flag: str, value: str) -> str:
        return value and (REDACTED if is_secret(flag) else shlex.quote(redacted(value)))

    return code(" ".join(f"{flag} {shown(flag, value)}".strip() for flag, value in flags.items()))


def _placement(placement: Placement) -> str:
    layers = f"{_or_unknown(placement.gpu_layers)} of {_or_unknown(placement.total_layers)}"
    facts = _known(
        ("{} layers on the GPU", layers),
        ("the experts of {} on the CPU", placement.cpu_expert_layers or None),
        ("{} of weights on the CPU", _size(placement.cpu_weight_bytes)),
    )
    return f"{facts} ({'estimate, ' if placement.estimate else ''}from: {placement.source})"


def _usage(usage: Usage | None, estimate: bool) -> str:
    if not usage or not usage.total_bytes:
        return ""
    weights, kv, compute = map(text.size, (usage.weight_bytes, usage.kv_bytes, usage.compute_bytes))
    return f"weights {weights}, KV {kv}, compute {compute}" + (" (estimate)" if estimate else "")


def _speed(now: float | None, recent: float | None) -> str:
    if now:
        return f"{text.speed(now)} tok/s"
    return UNKNOWN if recent is None else f"{text.speed(recent)} tok/s when it last ran"


def _requests(requests: Sequence[Request]) -> str:
    headings = ["Prompt", "Cached", "Generated", "First token", "Prefill tok/s", "Decode tok/s"]
    return _table(
        [*headings, "Timed by"],
        (
            [
                _prompt(r),
                *map(_or_unknown, (r.cached_tokens, r.decoded_tokens)),
                _or_unknown(r.first_token_s, _seconds),
                _or_unknown(r.prefill_tokens_per_s, text.speed),
                _or_unknown(r.decode_tokens_per_s, text.speed),
                "the server" if r.exact else "polling",
            ]
            for r in requests
        ),
    )


def _prompt(request: Request) -> str:
    if request.prompt_tokens is None and request.prefilled_tokens:
        return f"at least {_count(request.prefilled_tokens)}"
    return _or_unknown(request.prompt_tokens)


def _hotspots(phase: str, profile: PhaseProfile) -> Iterator[str]:
    yield f"#### CPU hotspots: {phase} phase"
    yield prose(f"{profile.summary} ({profile.tool}, {text.counted(profile.samples, 'sample')})")
    yield _table(
        ["Share", "Class", "Symbol", "Library"],
        (
            [f"{spot.share:.0%}", spot.symbol_class, code(spot.symbol), code(spot.library)]
            for spot in profile.hotspots[:HOTSPOTS_SHOWN]
        ),
    )


def _comparison(comparison: Comparison) -> str:
    def setting(flag: str, value: str | None) -> str:
        if not value:
            return "not given" if value is None else "given"
        return code(REDACTED if is_secret(flag) else value)

    rows = [
        [code(flag), setting(flag, before), setting(flag, after)]
        for flag, (before, after) in comparison.changed_flags.items()
    ]
    depth = "at a like depth" if comparison.like_depth else "depth not matched"
    for name, measure, write in (
        ("Prefill tok/s", comparison.prefill_tokens_per_s, text.speed),
        (f"Decode tok/s, {depth}", comparison.decode_tokens_per_s, text.speed),
        ("First token", comparison.first_token_s, _seconds),
        ("Layers on the GPU", comparison.gpu_layers, _count),
        ("Weights on the CPU", comparison.cpu_weight_bytes, text.size),
    ):
        rows.append([name, _or_unknown(measure.before, write), _or_unknown(measure.after, write)])
    return _table(["Setting or result", "Before", "After"], rows)


def _hardware(frame: Frame) -> dict[str, str]:
    parts = _host(frame.host) if frame.host else {}
    parts["Pressure"] = _pressure(frame.pressure)
    for gpu in frame.gpus:
        name = f"GPU {gpu.index}" + (" (simulated)" if gpu.simulated else "")
        parts |= {name: _card(gpu), f"{name} load": _gpu_load(gpu)}
    return parts


def _host(host: HostFrame) -> dict[str, str]:
    return {
        "CPU": f"{_name(host.cpu_name)}, {text.counted(host.cpus, 'logical CPU')}",
        "RAM": _known(
            ("{}", _size(host.ram_total_bytes)),
            ("{} available", _size(host.ram_available_bytes)),
            ("{} of swap in use", _size(host.swap_used_bytes)),
        ),
        "Paging": _paging(host.paging),
    }


def _card(gpu: GpuFrame) -> str:
    return _known(
        ("{}", _name(gpu.name)),
        ("**{}**", None if gpu.state == "ok" else gpu.state),
        ("driver {}", gpu.driver_version and code(gpu.driver_version)),
        ("{} unified" if gpu.unified else "{}", _size(gpu.vram_total_bytes)),
        ("{} now", gpu.link),
        ("{} at best", gpu.max_link),
    )


def _gpu_load(gpu: GpuFrame) -> str:
    return _known(
        ("sm {:.0f}%", gpu.sm_percent),
        ("mem {:.0f}%", gpu.mem_percent),
        ("PCIe rx {}", _rate(gpu.pcie_rx_bytes_per_s)),
        ("PCIe tx {}", _rate(gpu.pcie_tx_bytes_per_s)),
        ("{} of VRAM used", _size(gpu.vram_used_bytes)),
        ("{} spilled to RAM", _size(gpu.spilled_bytes)),
        ("{:.0f} W", gpu.power_w),
        ("limit {:.0f} W", gpu.power_limit_w),
        ("{:.0f} °C", gpu.temperature_c),
        ("held back by {}", " and ".join(gpu.throttles or ()) or None),
    )


def _pressure(pressure: dict[Resource, Pressure]) -> str:
    stalls = {
        resource: _known(("some {:.1f}%", p.some_percent), ("full {:.1f}%", p.full_percent))
        for resource, p in pressure.items()
    }
    return "; ".join(f"{resource} {stall or UNKNOWN}" for resource, stall in stalls.items())


def _paging(paging: PagingRates) -> str:
    return _known(
        ("swap in {}", _rate(paging.swap_in_bytes_per_s)),
        ("swap out {}", _rate(paging.swap_out_bytes_per_s)),
        ("refaults {}", _rate(paging.refault_bytes_per_s)),
    )


def _gaps(frame: Frame) -> Iterator[str]:
    for source in frame.sources:
        if source.state != "ok":
            detail = source.detail and f": {prose(source.detail)}"
            yield f"{code(source.name)} is {source.state}{detail}"
    for reason, rule_ids in frame.verdict.unchecked_by_reason.items():
        yield f"Could not check {', '.join(map(code, rule_ids))}: {prose(reason)}"


def _section(heading: str, body: str) -> list[str]:
    return [heading, body] if body else []


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines if line)


def _facts(heading: str, facts: dict[str, str]) -> str:
    return _table([heading, "Value"], ([name, fact] for name, fact in facts.items() if fact))


def _table(headings: list[str], rows: Iterable[list[str]]) -> str:
    body = [table_row(row) for row in rows]
    return "\n".join([table_row(headings), "|---" * len(headings) + "|", *body]) if body else ""


def _known(*facts: tuple[str, object]) -> str:
    return ", ".join(form.format(value) for form, value in facts if value is not None)


def _name(name: str | None) -> str:
    return code(name or "") or UNKNOWN


def _count(number: float) -> str:
    return f"{number:,.0f}"


def _seconds(seconds: float) -> str:
    return f"{seconds:.2f} s"


def _or_unknown(value: float | None, write: Callable[[float], str] = _count) -> str:
    return UNKNOWN if value is None else write(value)


def _size(count_bytes: int | None) -> str | None:
    return None if count_bytes is None else text.size(count_bytes)


def _rate(bytes_per_s: float | None) -> str | None:
    return None if bytes_per_s is None else text.throughput(bytes_per_s)
