"""Each GPU's link, power, heat, clocks and processes."""

import re

from spilltop.diagnosis.activity import rates
from spilltop.diagnosis.frame.machine import GpuFrame
from spilltop.diagnosis.text import size, throughput
from spilltop.tui.drawing.figures import MISSING, figure, gpu_name, optional, out_of, percent
from spilltop.tui.drawing.rows import MARGIN, Row, Span, beside, join, rule, table
from spilltop.tui.drawing.styles import CRITICAL, FAINT, PLAIN, STRONG, WARNING
from spilltop.tui.playback.scene import Scene

_TITLES = ("", "", "", "sm", "mem", "pcie rx", "pcie tx", "link", "VRAM", "power", "temp", "clock")
_SHED_ORDER = (11, 6, 1, 9, 10, 7, 5, 4)
_BRIEF_CELLS = 18


def gpu_panel(scene: Scene, width: int, height: int) -> list[Row]:
    gpus = scene.frame.gpus
    if not gpus:
        return []
    simulated = ("simulated" if any(gpu.simulated for gpu in gpus) else "", WARNING)
    driver = (f"driver {gpus[0].driver_version}" if gpus[0].driver_version else "", FAINT)
    if len(gpus) == 1:
        details = _details(gpus[0])
        if height == 1:
            return [rule("gpu", width, *details)] if join(details) else []
        title = rule("gpu", width, simulated, (gpu_name(gpus[0]), FAINT), driver)
        rows = [[MARGIN, *join(details, width - 2)]] if join(details) else []
        rows += _processes(scene, width)
        return [title, *rows][:height] if rows else []
    lines = [_line(scene, gpu) for gpu in gpus]
    if height <= len(gpus):
        return [rule("gpus", width, simulated, ("sm, VRAM", FAINT)), *_grid(lines, width)][:height]
    titles, *rows = table([[(title, FAINT) for title in _TITLES], *lines], width, _SHED_ORDER, 3)
    if height == len(gpus) + 1:
        # There is no row to spare, so the titles sit on the panel's rule.
        heading = "".join(text for text, _ in titles).ljust(width)
        heading = re.sub("(?<= ) +(?= )", lambda gap: "─" * len(gap[0]), heading)
        return [[("─ ", FAINT), ("gpus ", STRONG), (heading[7:], FAINT)], *rows]
    return [rule("gpus", width, simulated, driver), titles, *rows, *_processes(scene, width)][
        :height
    ]


def _trouble(gpu: GpuFrame) -> Span:
    if gpu.state != "ok":
        return gpu.state, {"suspended": FAINT, "stale": WARNING, "lost": CRITICAL}[gpu.state]
    throttles = gpu.throttles or ()
    # The power cap is how a busy card normally runs.
    return ", ".join(throttles), FAINT if throttles == ("power-cap",) else WARNING


def _power(gpu: GpuFrame) -> Span:
    limit = "" if gpu.power_limit_w is None else f"/{gpu.power_limit_w:.0f}"
    return optional(gpu.power_w, lambda watts: f"{watts:.0f}{limit} W")


def _details(gpu: GpuFrame) -> list[Span]:
    link = "unified memory" if gpu.unified else str(gpu.link or "")
    if gpu.link and gpu.max_link and gpu.link != gpu.max_link:
        link += f" of {str(gpu.max_link).removeprefix('PCIe ')}"
    return [
        _trouble(gpu),
        _power(gpu),
        optional(gpu.temperature_c, "{:.0f}°C".format),
        (link, PLAIN),
        optional(gpu.sm_clock_mhz, "sm {} MHz".format),
        optional(gpu.mem_clock_mhz, "mem {} MHz".format),
    ]


def _processes(scene: Scene, width: int) -> list[Row]:
    """VRAM by process, over all GPUs."""
    held: dict[tuple[int, str], list[int | None]] = {}
    for gpu in scene.frame.gpus:
        for process in gpu.processes or ():
            held.setdefault((process.pid, process.name or "pid"), []).append(process.vram_bytes)
    totals = {who: rates.total(each) for who, each in held.items()}
    parts = [
        [(name, PLAIN), (f" {pid} ", FAINT), figure(totals[pid, name], size)]
        for pid, name in sorted(totals, key=lambda who: -(totals[who] or 0))
    ]
    return [[MARGIN, *join(parts, width - 2)]] if parts else []


def _line(scene: Scene, gpu: GpuFrame) -> Row:
    used, total = gpu.vram_used_bytes, gpu.vram_total_bytes
    trouble, trouble_style = _trouble(gpu)
    line = [
        (str(gpu.index), STRONG),
        (gpu_name(gpu), PLAIN),
        (trouble.split(",")[0].removeprefix("hardware-").removeprefix("power-"), trouble_style),
        figure(gpu.sm_percent, lambda value: percent(value).rjust(4)),
        figure(gpu.mem_percent, lambda value: percent(value).rjust(4)),
        figure(gpu.pcie_rx_bytes_per_s, lambda rate: throughput(rate).rjust(9)),
        figure(gpu.pcie_tx_bytes_per_s, lambda rate: throughput(rate).rjust(9)),
        (str(gpu.link or MISSING).removeprefix("PCIe "), PLAIN),
        (MISSING, FAINT) if used is None or total is None else (out_of(used, total), PLAIN),
        figure(gpu.power_w, "{:3.0f} W".format),
        figure(gpu.temperature_c, "{:.0f}°C".format),
        figure(gpu.sm_clock_mhz, "{:4} MHz".format),
    ]
    if scene.server and scene.server.gpu_indices and gpu.index not in scene.server.gpu_indices:
        return [(text, FAINT) for text, _ in line]
    return line


def _grid(lines: list[Row], width: int) -> list[Row]:
    """Several GPUs to a row, with the barest figures."""
    across = max((width + 2) // (_BRIEF_CELLS + 2), 1)
    briefs = [[line[0], line[3], (line[8][0].split("/")[0] + " GiB", line[8][1])] for line in lines]
    rows = table(briefs, _BRIEF_CELLS)
    return beside([rows[first::across] for first in range(across)], (width + 2) // across - 2)
