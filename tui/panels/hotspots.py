"""Where the server's CPU time goes: by symbol where it is profiled, or else by thread."""

import re

from spilltop.diagnosis.frame.cpu import CpuUse, Hotspot, PhaseProfile, SymbolClass
from spilltop.probes.readings.source import SourceStatus
from spilltop.tui.drawing.figures import optional
from spilltop.tui.drawing.memo import memoized
from spilltop.tui.drawing.rows import (
    MARGIN,
    Row,
    Span,
    beside,
    clip,
    fit,
    gauge,
    join,
    length,
    remedy,
    rule,
    spread,
    wrap,
)
from spilltop.tui.drawing.styles import ACCENT, FAINT, GOOD, PLAIN, STRONG, WARNING, Style
from spilltop.tui.playback.scene import Scene

CLASS_STYLES: dict[SymbolClass, Style] = {
    "weights": ACCENT,
    "attention": "magenta",
    "sampling": "blue",
    "barrier": PLAIN,
    "gpu-wait": GOOD,
    "paging": WARNING,
    "other": FAINT,
}
_THREAD_CELLS = 36
_ROOMY_HEIGHT = 7
LEAST_SHARE = 0.005
"""Up to this, a share would read as 0%."""
# Short arguments stay, as they tell gemm<2> from gemm<4>.
_TEMPLATE_ARGUMENTS = re.compile(r"<(?:[^<>]|<[^<>]*>){5,}>")


def hotspot_panel(scene: Scene, width: int, height: int, phase: str | None = None) -> list[Row]:
    """Of `phase`, or else of the one that runs or ran last."""
    server = scene.server
    if server is None or server.pid is None:
        return []
    current = phase in (None, server.hotspots_phase)
    phase = phase or server.hotspots_phase
    figures = counters(server.cpu) if current else []
    profile = next((each for name, each in server.profiles.items() if name == phase), None)
    if profile:
        title = f"cpu hotspots · {profile.tool}" + ("" if phase == "unknown" else f" · {phase}")
        rows = _heading(title, figures, width, height)
        return [*rows, *profile_rows(profile, width, height - len(rows))][:height]
    rows = _heading("cpu by thread", figures, width, height)
    advice = no_profile(profiler(scene), width, max(height - len(rows) - 1, 1))
    threads = thread_rows(server.cpu, width, height - len(rows) - len(advice))
    return [*rows, *threads, *advice][:height]


def _heading(title: str, figures: list[Span], width: int, height: int) -> list[Row]:
    """The figures go on the rule, unless it is too short for them and there is a row to spare."""
    if height < _ROOMY_HEIGHT or sum(bool(text) for text, _ in figures) <= (width - 30) // 16:
        return [rule(title, width, *figures)]
    return [rule(title, width), [MARGIN, *join(figures, width - 2)]]


def counters(cpu: CpuUse) -> list[Span]:
    """The figures of `perf stat`."""
    return [
        optional(cpu.cpus_used, "{:.1f} CPUs".format, FAINT),
        optional(cpu.faults_per_s, "{:,.0f} faults/s".format, FAINT),
        optional(cpu.instructions_per_cycle, "IPC {:.1f}".format, FAINT),
        optional(cpu.backend_stall_percent, "{:.0f}% backend idle".format, FAINT),
        optional(cpu.branch_miss_percent, "{:.1f}% branch misses".format, FAINT),
    ]


@memoized
def profile_rows(profile: PhaseProfile, width: int, height: int) -> list[Row]:
    summary = profile.summary
    if len(summary) > width - 2:
        summary = summary.partition(";")[0]
    if height == 1 and profile.hotspots:
        return [_hotspot(profile.hotspots[0], width)]
    rows = wrap([MARGIN], (summary, PLAIN), width - 1, 2 if height > 5 else 1)
    shown = profile.hotspots[: max(height - len(rows), 0)]
    return rows + [_hotspot(each, width) for each in shown if each.share > LEAST_SHARE]


def _hotspot(hotspot: Hotspot, width: int) -> Row:
    style = CLASS_STYLES[hotspot.symbol_class]
    row = [(f"{hotspot.share:5.0%} ", STRONG)]
    if width >= 76:
        row += [*gauge(hotspot.share, 8, style), MARGIN]
    row.append((hotspot.symbol_class.replace("gpu-", "GPU ").ljust(10), style))
    library = [(f"  {hotspot.library.partition('.so')[0]}", FAINT)]
    symbol = hotspot.symbol
    if length(row + library) + len(symbol) >= width:
        symbol = _TEMPLATE_ARGUMENTS.sub("<…>", symbol)
    row.append((symbol, PLAIN))
    if width < 56 or length(row + library) >= width:
        return clip(row, width - 1)
    return spread(row, library, width - 1)


def thread_rows(cpu: CpuUse, width: int, height: int) -> list[Row]:
    across = max((width + 2) // (_THREAD_CELLS + 2), 1)
    rows = [
        [
            (f"{thread.cpu_percent:4.0f}% ", STRONG),
            *gauge(thread.cpu_percent / 100, 6, ACCENT),
            *fit([(f" {thread.name}", PLAIN)], 16),
            (f" {thread.tid}", FAINT),
        ]
        for thread in cpu.threads[: max(height, 0) * across]
    ]
    return beside([rows[first::across] for first in range(across)], (width + 2) // across - 2)


def profiler(scene: Scene) -> SourceStatus | None:
    pid = scene.server.pid if scene.server else None
    sources = scene.frame.sources
    return next((s for s in sources if s.name in ("perf", "py-spy") and s.pid in (None, pid)), None)


@memoized
def no_profile(source: SourceStatus | None, width: int, limit: int) -> list[Row]:
    """Why there are no symbols, and the command that would supply them."""
    if source is None:
        return []
    if source.state in ("ok", "waiting"):
        return [[(" symbols appear once the server has worked for a moment", FAINT)]]
    lead = [(f" {source.name}: ", WARNING)]
    detail = (source.detail.removeprefix(f"{source.name} is "), PLAIN)
    if not source.remedy:
        return wrap(lead, detail, width - 1, limit)
    for rows in (
        wrap(lead, detail, width - 1) + remedy(source.remedy, width),
        [[*lead, (source.remedy, ACCENT)]],
    ):
        if len(rows) <= limit and length(rows[0]) <= width:
            return rows
    # Part of a command is worse than none.
    return [[*lead, (f"{source.state}; s shows how to get it", PLAIN)]]
