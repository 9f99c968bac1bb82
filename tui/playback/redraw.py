"""Decides whether a new Frame is worth drawing. While nothing happens, few are."""

from spilltop.diagnosis.frame import Frame

RESTING_REDRAW_S = 5
OPENING_S = 10
"""At first every Frame is drawn, to show that the screen is alive."""
_QUIET_PHASES = {"idle", "sleeping", "unknown"}
_BUSY_PERCENT = 10


def worth_drawing(frame: Frame, drawn: Frame | None) -> bool:
    return (
        drawn is None
        or frame.elapsed_s < OPENING_S
        or frame.elapsed_s - drawn.elapsed_s >= RESTING_REDRAW_S
        or _is_lively(frame)
        or _is_lively(drawn)
        or _outline(frame) != _outline(drawn)
    )


def _is_lively(frame: Frame) -> bool:
    phases = {server.phase for server in frame.servers}
    memory = frame.pressure.get("memory")
    percents = [memory.some_percent if memory else None]
    if not phases or "unknown" in phases:  # then only the meters can tell
        percents += [gpu.sm_percent for gpu in frame.gpus]
        percents += [100 * (server.cpu.cpus_used or 0) for server in frame.servers]
    is_dmon_log = not phases and frame.host is None
    return (
        is_dmon_log
        or not phases <= _QUIET_PHASES
        or any((percent or 0) >= _BUSY_PERCENT for percent in percents)
    )


def _outline(frame: Frame) -> object:
    """What has to show at once when it changes."""
    return (
        frame.verdict.label,
        [(s.pid, s.phase, s.model, s.address, s.placement, s.verdict.label) for s in frame.servers],
        # Timings and symbols can come some Frames after the work that they are of.
        [(s.recent_tokens_per_s, s.requests, s.comparison, set(s.profiles)) for s in frame.servers],
        [(finding.id, finding.pid, finding.severity) for finding in frame.findings],
        [gpu.state for gpu in frame.gpus],
        [(source.name, source.state) for source in frame.sources],
    )
