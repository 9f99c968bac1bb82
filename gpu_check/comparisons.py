"""Holds spilltop's figures and verdicts against the real ones.

Without a real figure, a comparison is not made. Without ours, it is a mismatch.
"""

import statistics
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from gpu_check.observation import Observation
from spilltop.diagnosis.frame.finding import Finding
from spilltop.diagnosis.text import MIB

Outcome = Literal["match", "MISMATCH", "not made"]
SIMULATED_SPEED = "a simulated card has no real speed"
SIMULATED_COST = "a toy model on a simulated card has no real cost"
ONLY_LOGGED = "this build tells it only in its log"
FOUND_BY_COST = ("deep-context",)
# True of a software GPU that is called a GeForce.
SIMULATED_FAULTS = ("slower-than-expected", "cpu-contention")


class Comparison(NamedTuple):
    subject: str
    ours: str
    real: str
    rule: str
    """What counts as a match, or why the comparison was not made."""
    outcome: Outcome


class Tolerance(NamedTuple):
    """How far ours may be from the real figure: shares of it, and then a margin in its unit."""

    under: float = 0
    over: float = 0
    margin: float = 0

    def allows(self, ours: float, real: float) -> bool:
        return real * (1 - self.under) - self.margin <= ours <= real * (1 + self.over) + self.margin

    def __str__(self) -> str:
        shares = f"{self.under:.0%} under to {self.over:.0%} over" if self.over else ""
        margin = f"give or take {self.margin:g}" if self.margin else ""
        return ", ".join(filter(None, (shares, margin))) or "equal"


class Meter(NamedTuple):
    subject: str
    column: str
    field: str
    scale: float
    tolerance: Tolerance


# dmon samples the bus for 20 ms a second, so its mean is rough.
_BUS = Tolerance(0.5, 1.0, 300)
METERS = (
    Meter("sm, %", "sm", "sm_percent", 1, Tolerance(margin=12)),
    Meter("mem, %", "mem", "mem_percent", 1, Tolerance(margin=12)),
    Meter("PCIe in, MB/s", "rxpci", "pcie_rx_bytes_per_s", 1e6, _BUS),
    Meter("PCIe out, MB/s", "txpci", "pcie_tx_bytes_per_s", 1e6, _BUS),
    Meter("power, W", "pwr", "power_w", 1, Tolerance(0.15, 0.15, 5)),
    Meter("temperature, C", "gtemp", "temperature_c", 1, Tolerance(margin=3)),
    Meter("sm clock, MHz", "pclk", "sm_clock_mhz", 1, Tolerance(0.1, 0.1)),
    Meter("memory clock, MHz", "mclk", "mem_clock_mhz", 1, Tolerance(0.1, 0.1)),
    Meter("VRAM in use, MiB", "fb", "vram_used_bytes", MIB, Tolerance(0.02, 0.02, 32)),
)
BUFFERS = (
    ("weights in VRAM, MiB", "model", "weight_bytes", Tolerance(0.02, 0.02)),
    ("KV cache in VRAM, MiB", "KV", "kv_bytes", Tolerance(0.02, 0.02)),
    ("compute buffer, MiB", "compute", "compute_bytes", Tolerance(0, 0.25, 1)),
)
MEASURED_SPEED = Tolerance(0.15, 0.15)
PREDICTED_SPEED = Tolerance(0.3, 0.4)


def figure(
    subject: str, ours: float | None, real: float | None, tolerance: Tolerance, why_not: str = ""
) -> Comparison:
    if real is None:
        return Comparison(subject, _number(ours), _number(real), why_not, "not made")
    matches = ours is not None and tolerance.allows(ours, real)
    return Comparison(subject, _number(ours), _number(real), str(tolerance), _outcome(matches))


def not_made(comparison: Comparison, reason: str) -> Comparison:
    return comparison._replace(rule=reason, outcome="not made")


def meters(seen: Observation) -> Iterator[Comparison]:
    for subject, column, field, scale, tolerance in METERS:
        values = [value for gpu in seen.gpus if (value := getattr(gpu, field)) is not None]
        ours = statistics.fmean(values) / scale if values else None
        yield figure(subject, ours, seen.dmon.get(column), tolerance, f"dmon gives no {column}")


def memory(seen: Observation) -> Iterator[Comparison]:
    ours, placement, unlogged = seen.server.memory, seen.server.placement, "not in the server's log"
    layers = placement.gpu_layers if placement else None
    yield figure("layers on the GPU", layers, seen.allocated.layers, Tolerance(), unlogged)
    for subject, kind, field, tolerance in BUFFERS:
        real = _mib(seen.allocated.buffer_bytes.get(kind))
        compared = figure(subject, _mib(getattr(ours.vram, field, None)), real, tolerance, unlogged)
        yield compared if ours.estimate else not_made(compared, "spilltop read the same log")
    held, real = _mib(ours.vram_held_bytes), _mib(seen.held_bytes)
    unlisted = "nvidia-smi does not list the server"
    yield figure("VRAM that it holds, MiB", held, real, Tolerance(0.02, 0.02, 32), unlisted)


def prefill_speed(seen: Observation) -> Comparison:
    """As it stood at the end, since a slow prefill can outlast the steady part."""
    servers = (each for frame in seen.frames for each in frame.servers if each.pid == seen.pid)
    ours = [*servers][-1].recent_tokens_per_s.get("prefill")
    # Ours is one prompt's speed, and without the log it need not be the last one's.
    real = min(seen.prefill_speeds, key=lambda speed: abs(speed - (ours or 0)))
    compared = figure("measured prefill, tok/s", ours, real, MEASURED_SPEED)
    return compared if ours or seen.tells_depth else not_made(compared, ONLY_LOGGED)


def measured_speed(seen: Observation) -> Comparison:
    ours = seen.server.speed.measured_tokens_per_s
    return figure("measured decode, tok/s", ours, seen.decode_tokens_per_s, MEASURED_SPEED)


def expected_speed(seen: Observation) -> Comparison:
    speed, real = seen.server.speed, seen.decode_tokens_per_s
    low, high = speed.expected_low_tokens_per_s, speed.expected_high_tokens_per_s
    ours = f"{_number(speed.expected_tokens_per_s)} ({_number(low)} to {_number(high)})"
    outcome = _outcome(low is not None and high is not None and low <= real <= high)
    compared = Comparison("expected decode, tok/s", ours, _number(real), "in the range", outcome)
    return not_made(compared, SIMULATED_SPEED) if seen.simulated and low else compared


def predicted_speed(fix: Finding, after: Observation) -> Iterator[Comparison]:
    promised, real = fix.predicted_tokens_per_s, after.decode_tokens_per_s
    compared = figure("decode predicted for the fix, tok/s", promised, real, PREDICTED_SPEED)
    yield not_made(compared, SIMULATED_SPEED) if after.simulated and promised else compared
    restart = after.server.comparison
    recalled = restart.predicted_decode_tokens_per_s if restart else None
    subject = "that prediction, recalled after the restart"
    yield figure(subject, recalled, promised, MEASURED_SPEED, "nothing was predicted")


def depth(seen: Observation) -> Comparison:
    tolerance = Tolerance(margin=seen.answers[-1].predicted_n + 16)
    compared = figure("depth, tokens", seen.server.speed.depth_tokens, seen.depth_tokens, tolerance)
    return compared if seen.tells_depth else not_made(compared, ONLY_LOGGED)


def healthy(seen: Observation) -> Comparison:
    verdict = seen.server.verdict
    outcome = _outcome(verdict.label == "HEALTHY")
    compared = Comparison(
        "verdict", f"{verdict.label}: {verdict.title}", "HEALTHY", "equal", outcome
    )
    speed = seen.server.speed
    slow = 0 < (speed.measured_tokens_per_s or 0) < (speed.expected_low_tokens_per_s or 0)
    about_to_warn = slow and verdict.label == "UNRATED"
    excused = seen.simulated and (about_to_warn or verdict.finding_id in SIMULATED_FAULTS)
    return not_made(compared, SIMULATED_SPEED) if excused else compared


def warns_of(seen: Observation, finding_id: str) -> Comparison:
    found = seen.finding(finding_id)
    if found:
        ours = f"{found.severity}: {found.title}; fix: {found.fix}"
    else:
        ours = f"not raised: {seen.server.verdict.unchecked.get(finding_id, 'it saw no fault')}"
    outcome = _outcome(found is not None and found.severity != "info")
    compared = Comparison("the fault", ours, finding_id, "a warning or worse", outcome)
    is_by_cost = found is not None or finding_id in FOUND_BY_COST
    excused = seen.simulated and outcome == "MISMATCH" and is_by_cost
    return not_made(compared, SIMULATED_COST) if excused else compared


def no_false_alarm(seen: Observation, true: Collection[str] = ()) -> Comparison:
    """At any time in the work, however briefly."""
    allowed = {*true, *(SIMULATED_FAULTS if seen.simulated else ())}
    alarms = {
        finding.id: f"{finding.id}: {finding.title}"
        for frame in seen.frames
        for finding in frame.findings
        if finding.severity != "info" and finding.id not in allowed
    }
    rule = f"none but {', '.join(sorted(allowed))}" if allowed else "none"
    ours = "; ".join(alarms.values()) or "none"
    return Comparison("other warnings", ours, "none", rule, _outcome(not alarms))


def _outcome(matches: bool) -> Outcome:
    return "match" if matches else "MISMATCH"


def _mib(size: int | None) -> float | None:
    return None if size is None else size / MIB


def _number(value: float | None) -> str:
    if value is None:
        return "unknown"
    return f"{value:,.0f}" if value >= 1000 else f"{round(value, 1):g}"
