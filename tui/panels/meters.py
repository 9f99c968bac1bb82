"""Which meters the timeline graphs, in which order, and how much each one matters."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from spilltop.diagnosis.frame.phase import WorkPhase
from spilltop.diagnosis.text import speed, throughput
from spilltop.tui.drawing.figures import MISSING, count, figure, percent
from spilltop.tui.drawing.rows import Row, Span, gauge
from spilltop.tui.drawing.styles import CRITICAL, FAINT, PHASE_STYLES, PLAIN, STRONG, WARNING, Style
from spilltop.tui.panels.graph import Axis, Runs, round_up, runs_of
from spilltop.tui.playback.scene import Scene
from spilltop.tui.playback.series import HOST, Owner, Values, meter_values

ASIDE_CELLS = 9
# fmt: off
PRECEDENCE = (
    "decode", "prefill", "sm", "psi mem!", "pcie rx!", "mem", "cpu",
    "swap!", "refaults!", "disk rd!", "pcie tx!", "maj flt!", "psi io!", "psi cpu!",
    "psi mem", "pcie rx", "pcie tx", "psi io", "psi cpu",
    "cg mem", "swap", "refaults", "disk rd", "maj flt", "cg io", "cg cpu",
)
# fmt: on
"""When rows are short, the earlier meters stay. A `!` marks one that has something to show."""
_RANKS = {priority: rank for rank, priority in enumerate(PRECEDENCE)}
NOTABLE_PRESSURE_PERCENT = {"memory": 10, "io": 10, "cpu": 50}
"""Some waiting for a CPU is normal on a machine that works."""
NOTABLE_BYTES_PER_S = 10e6
NOTABLE_FAULTS_PER_S = 100
NOTABLE_LINK_SHARE = 0.1
_LEAST_LINK_BYTES_PER_S = 1e9


@dataclass(eq=False)
class Meter:
    label: str
    figure: Span
    values: list[float]
    top: float
    top_text: str
    priority: str
    """Its entry in PRECEDENCE."""
    weight: float = 0
    """Its claim on spare rows."""
    aside: Row = field(default_factory=list)
    runs: Runs | None = None
    """Its own styles. Without them it takes those of the phases."""

    @property
    def rank(self) -> int:
        return _RANKS[self.priority]

    def ranks_with(self, priority: str) -> bool:
        """Or above it."""
        return _RANKS[self.priority] <= _RANKS[priority]


class Meters:
    """A meter that has had no value in view is left out. One that shows trouble moves up."""

    def __init__(self, scene: Scene, axis: Axis) -> None:
        self._scene, self._axis = scene, axis
        self._server: Owner = ("server", scene.server_id)
        self._gpus: list[Owner] = [("gpu", gpu.index) for gpu in scene.gpus]
        self._now: dict[Owner, Values] = dict(meter_values(scene.frame))

    def __iter__(self) -> Iterator[Meter]:
        if self._scene.server or self._has(self._server, "phase"):
            yield self._speed("decode", weight=3)
            yield self._speed("prefill", weight=2)
        yield from self._gpu_meters()
        yield from self._cpu()
        yield from self._pressures()
        yield from self._paging()

    def _has(self, owner: Owner, name: str) -> bool:
        return self._scene.history.has(owner, name, self._axis.start)

    def _read(self, owners: list[Owner], name: str) -> tuple[float | None, list[float]]:
        """The highest of the owners' values: at the moment shown, and in each column."""
        if len(owners) == 1:
            now = self._now.get(owners[0], {}).get(name)
            return now, self._axis.peaks(self._scene, owners, name)
        known = [v for owner in owners if (v := self._now.get(owner, {}).get(name)) is not None]
        return max(known, default=None), self._axis.peaks(self._scene, owners, name)

    def _speed(self, phase: WorkPhase, weight: float) -> Meter:
        server, style = self._scene.server, PHASE_STYLES[phase]
        now, values = self._read([self._server], phase)
        top = round_up(max(*values, 10))
        meter = Meter(phase, (MISSING, FAINT), values, top, f"{top:g} tok/s", phase, weight)
        meter.runs = [(0, len(values), style)]
        if now:
            meter.figure = f"{speed(now)} tok/s", f"{STRONG} {style}"
        elif server and phase in server.recent_tokens_per_s:
            meter.figure = f"{speed(server.recent_tokens_per_s[phase])} tok/s", FAINT
            meter.aside = [("last run", FAINT)]
        if server and phase == "prefill" and server.prefill_progress is not None:
            meter.aside = gauge(server.prefill_progress, ASIDE_CELLS, style)
        return meter

    def _gpu_meters(self) -> Iterator[Meter]:
        gpus = self._scene.gpus
        if not gpus:
            return
        meters = [
            self._share(name, self._gpus, name, 100, percent, weight=2.5)
            for name in ("sm", "mem")
            if gpus[0].state != "ok" or any(self._has(owner, name) for owner in self._gpus)
        ]
        capacity = max((gpu.pcie_capacity_bytes_per_s or 0 for gpu in gpus), default=0)
        for name, weight in (("rx", 1.5), ("tx", 0)):
            if any(self._has(owner, name) for owner in self._gpus):
                meter = self._share(f"pcie {name}", self._gpus, name, capacity, throughput)
                if max(meter.values) >= NOTABLE_LINK_SHARE * meter.top:
                    meter.priority, meter.weight = f"{meter.label}!", weight
                meters.append(meter)
        for meter in meters:
            if meter.figure[0] == MISSING and gpus[0].state != "ok":
                meter.figure = gpus[0].state, FAINT if gpus[0].state == "suspended" else WARNING
            yield meter

    def _share(
        self,
        label: str,
        owners: list[Owner],
        name: str,
        capacity: float,
        write: Callable[[float], str],
        weight: float = 0,
    ) -> Meter:
        """A meter against its capacity. That of a link may be unknown: then it has no gauge."""
        now, values = self._read(owners, name)
        top = capacity if capacity > 0 else round_up(max(*values, _LEAST_LINK_BYTES_PER_S))
        meter = Meter(label, figure(now, write, STRONG), values, top, write(top), label, weight)
        if capacity and now is not None:
            meter.aside = gauge(now / capacity, ASIDE_CELLS, PLAIN)
        return meter

    def _cpu(self) -> Iterator[Meter]:
        server, host = self._scene.server, self._scene.frame.host
        owner = self._server if self._has(self._server, "cpu") else HOST
        if host and self._has(owner, "cpu"):
            cpus = (server and server.cpu.cpus_allowed) or host.cpus
            write = f"{{:.1f}} of {cpus:.3g}".format
            meter = self._share("cpu", [owner], "cpu", cpus, write, weight=2)
            meter.label = "host cpu" if owner == HOST else "cpu"
            meter.top_text = f"{meter.top:.3g} CPU{'s' * (meter.top != 1)}"
            yield meter

    def _pressures(self) -> Iterator[Meter]:
        troubled = set()
        for owner, prefix in ((HOST, "psi"), (self._server, "cg")):
            for resource, short in (("memory", "mem"), ("io", "io"), ("cpu", "cpu")):
                if self._has(owner, f"{resource} some"):
                    meter = self._pressure(f"{prefix} {short}", owner, resource)
                    # The cgroup's trouble is news only where the host's meter does not show it.
                    if meter.weight and resource not in troubled:
                        meter.priority = f"psi {short}!"
                        troubled.add(resource)
                    yield meter

    def _pressure(self, label: str, owner: Owner, resource: str) -> Meter:
        some, somes = self._read([owner], f"{resource} some")
        full = self._now.get(owner, {}).get(f"{resource} full")
        notable = NOTABLE_PRESSURE_PERCENT[resource]

        def alarm(value: float | None, style: Style) -> Style:
            return style if (value or 0) >= notable else FAINT

        shown = figure(some, "some {:3.0f}%".format, alarm(some, WARNING))
        highest = max(somes)
        top = min(round_up(max(highest, 3 * notable)), 100)
        meter = Meter(label, shown, somes, top, percent(top), label, runs=[(0, len(somes), FAINT)])
        if full is not None:
            meter.aside = [(f"full {full:3.0f}%", alarm(full, CRITICAL))]
        if highest >= notable:
            meter.weight = 2 if resource == "memory" else 1
            fulls = self._axis.peaks(self._scene, [owner], f"{resource} full")
            meter.runs = runs_of(
                CRITICAL if full >= notable else WARNING if some >= notable else FAINT
                for some, full in zip(somes, fulls, strict=True)
            )
        return meter

    def _paging(self) -> Iterator[Meter]:
        for label, name, write, notable in (
            ("swap", "swap", throughput, NOTABLE_BYTES_PER_S),
            ("refaults", "refault", throughput, NOTABLE_BYTES_PER_S),
            ("maj flt", "faults", lambda rate: f"{count(rate)}/s", NOTABLE_FAULTS_PER_S),
            ("disk rd", "disk", throughput, NOTABLE_BYTES_PER_S),
        ):
            owner = self._server if self._has(self._server, name) else HOST
            if self._has(owner, name):
                now, values = self._read([owner], name)
                highest = max(values)
                top = round_up(max(highest, 5 * notable))
                shown = figure(now, write, WARNING if now and now >= notable else FAINT)
                meter = Meter(label, shown, values, top, write(top), label)
                meter.runs = [(0, len(values), FAINT)]
                if highest >= notable:
                    meter.priority, meter.weight = f"{label}!", 1
                    meter.runs = [(0, len(values), WARNING)]
                yield meter
