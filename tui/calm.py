"""Decides whether a new Frame is worth drawing. While nothing happens, few are."""

from spilltop.diagnosis.frame import Frame, GpuFrame

RESTING_REDRAW_S = 10
_RESTING = ("idle", "sleeping")
_BUSY_PERCENT = 10


def worth_drawing(frame: Frame, drawn: Frame | None) -> bool:
    return (
        drawn is None
        or frame.elapsed_s - drawn.elapsed_s >= RESTING_REDRAW_S
        or _is_lively(frame)
        or _is_lively(drawn)
        or _outline(frame) != _outline(drawn)
    )


def _is_lively(frame: Frame) -> bool:
    memory = frame.pressure.get("memory")
    if memory and (memory.some_percent or 0) >= _BUSY_PERCENT:
        return True
    if frame.servers:
        return any(
            server.phase not in _RESTING
            and (server.phase != "unknown" or (server.cpu.cpus_used or 0) * 100 >= _BUSY_PERCENT)
            for server in frame.servers
        ) or any(server.phase == "unknown" and _any_busy(frame.gpus) for server in frame.servers)
    # With no host either, this is a dmon log, and each of its lines is wanted.
    return frame.host is None or _any_busy(frame.gpus)


def _any_busy(gpus: tuple[GpuFrame, ...]) -> bool:
    return any((gpu.sm_percent or 0) >= _BUSY_PERCENT for gpu in gpus)


def _outline(frame: Frame) -> object:
    """What has to show at once when it changes."""
    return (
        frame.verdict.label,
        [(s.pid, s.phase, s.model, s.address, s.placement, s.verdict.label) for s in frame.servers],
        [(finding.id, finding.pid, finding.severity) for finding in frame.findings],
        [gpu.state for gpu in frame.gpus],
        [(source.name, source.state) for source in frame.sources],
    )
