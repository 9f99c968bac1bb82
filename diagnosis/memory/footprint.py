"""One server's memory, brought up to date on each tick."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from msgspec.structs import replace as replace_fields

from spilltop.diagnosis.activity.rates import total
from spilltop.diagnosis.frame.memory import Memory, Placement, Usage
from spilltop.diagnosis.memory import devices
from spilltop.diagnosis.memory.budget import Budget, active_bytes, budget_of
from spilltop.diagnosis.memory.devices import Holding
from spilltop.diagnosis.memory.mapping import Mapping, read_mapping
from spilltop.diagnosis.memory.placement import (
    Located,
    PlacementInputs,
    locate,
    logged_gpu_weight_bytes,
)
from spilltop.diagnosis.memory.room import Room, room_around, room_before_loading, stepped
from spilltop.diagnosis.memory.settings import Settings, settings_of
from spilltop.diagnosis.memory.shape import Shape, shape_of
from spilltop.diagnosis.memory.split import Split
from spilltop.diagnosis.text import GIB
from spilltop.probes.readings.gpu import Gpu
from spilltop.probes.readings.log import Load
from spilltop.probes.readings.model import Model
from spilltop.probes.readings.sample import Server

_NOT_LOADED = ("connecting", "loading", "sleeping", "empty")
_LAZY_TABLE_BYTES = 4 * GIB  # For a lookup table this large, llama.cpp keeps the whole file mapped.


@dataclass(frozen=True)
class Footprint:
    settings: Settings = field(default_factory=Settings)
    placement: Placement | None = None
    memory: Memory = field(default_factory=Memory)
    backend: str | None = None
    holdings: tuple[Holding, ...] = ()
    split: Split | None = None
    """The placement layer by layer. None without the model's header."""
    room: Room | None = None
    """None where nothing tells how much VRAM there is."""
    gpu_in_use: bool = False
    """Whether anything but -ngl shows that a GPU holds weights."""

    @property
    def gpu_indices(self) -> tuple[int, ...]:
        return tuple(holding.gpu.card.index for holding in self.holdings)

    def active_bytes(self, context_used_tokens: int) -> tuple[int, int] | None:
        """What one decoded token reads on the GPUs and on the CPU."""
        if self.split is None:
            return None
        return active_bytes(self.split, self.settings, context_used_tokens)


class FootprintTracker:
    def __init__(self) -> None:
        self._model: Model | None = None
        self._shape: Shape | None = None

    def update(self, server: Server, gpus: Sequence[Gpu]) -> Footprint:
        if server.model is not self._model and server.model != self._model:
            self._shape = shape_of(server.model) if server.model else None
        self._model = server.model
        settings = settings_of(server)
        if not server.launch.traits.runs_gguf or server.state in _NOT_LOADED:
            holdings = devices.holdings_of(server, gpus, proven=False)
            return Footprint(settings, memory=_measured(server, holdings), holdings=holdings)
        return _loaded(server, gpus, self._shape, settings)


def _loaded(
    server: Server, gpus: Sequence[Gpu], shape: Shape | None, settings: Settings
) -> Footprint:
    load = server.load
    if shape and load.total_layers not in (None, len(shape.layers)):
        load = Load(devices=load.devices)  # Another model's, such as the draft's.
    mapping = read_mapping(shape, server.mapped) if shape else None
    proven = bool(logged_gpu_weight_bytes(load) or (mapping and mapping.proves_gpu))
    holdings = devices.holdings_of(server, gpus, proven=proven)
    held = total([holding.at_most_bytes for holding in holdings])
    if shape and mapping and not mapping.gone and _may_not_unmap(server, shape, holdings):
        mapping = Mapping()
    inputs = PlacementInputs(
        settings=settings,
        load=load,
        mapping=mapping,
        claim=server.props.claim,
        no_gpu=not proven and devices.uses_no_gpu(server, gpus, holdings),
        gpus=max(len(holdings), 1),
        vram_bytes=None if held is None else -stepped(-held),
        splits_experts=server.launch.is_llama_server,
    )
    placement, split = located = locate(shape, inputs)
    on_cpu = placement is not None and placement.gpu_layers == 0
    if on_cpu:  # It may still send its prefill to a GPU that lists it.
        holdings = tuple(holding for holding in holdings if holding.process)
    signs = (
        proven,
        holdings,
        inputs.claim,
        mapping and mapping.gone,
        devices.names_unseen_device(server),
    )
    budget = budget_of(split, settings, inputs.gpus) if split else None
    return Footprint(
        settings=settings,
        placement=placement,
        memory=_with_usage(_measured(server, holdings), budget, load),
        backend="CPU" if on_cpu else devices.used_backend(server),
        holdings=holdings,
        split=split,
        room=_room(server, located, budget, holdings, inputs),
        gpu_in_use=not on_cpu and any(signs),
    )


def _may_not_unmap(server: Server, shape: Shape, holdings: Sequence[Holding]) -> bool:
    """Whether a file that is still mapped whole could have been uploaded all the same."""
    mode = server.launch.flags.get("--lazy-mode", "auto")
    lazy = mode == "on" or (mode == "auto" and shape.lookup_bytes > _LAZY_TABLE_BYTES)
    return lazy or sum(holding.held_bytes or 0 for holding in holdings) > shape.weight_bytes / 2


def _room(
    server: Server,
    located: Located,
    budget: Budget | None,
    holdings: Sequence[Holding],
    inputs: PlacementInputs,
) -> Room | None:
    placement, fit_margin = located.placement, inputs.settings.fit_margin_bytes
    if budget is None or placement is None or "--rpc" in server.launch.flags:
        return None
    if room := room_around(holdings, budget.vram.total_bytes):
        return room
    # With no driver to ask, what a second model takes is unknown. It may use up --fit's margin.
    alone = server.launch.flags.keys().isdisjoint(("--mmproj", "--model-draft"))
    free = [device.free_bytes for device in inputs.load.devices if device.free_bytes]
    if free and alone:
        return replace(room_before_loading(free), source="log")
    moved_by_fit = inputs.settings.placed_by_server and placement.cpu_weight_bytes
    if moved_by_fit and placement.gpu_layers and fit_margin is not None:
        # --fit stopped where only its margin was left. Ollama's is not known, so none is assumed.
        left = fit_margin if alone and server.launch.traits.has_fit else 0
        return Room((budget.vram.total_bytes + left,), source="fit")
    return None


def _measured(server: Server, holdings: Sequence[Holding]) -> Memory:
    process, limit, claim = server.process, server.memory_limit, server.props.claim
    file_bytes = process.file_bytes if process else None
    mapped = sum(span.end - span.start for span in server.mapped)
    return Memory(
        vram_held_bytes=total([holding.held_bytes for holding in holdings]),
        resident_bytes=total([process.anonymous_bytes, file_bytes]) if process else None,
        swapped_bytes=process.swapped_bytes if process else None,
        limit_bytes=limit.limit_bytes if limit else None,
        model_resident_share=None if file_bytes is None else _share(file_bytes, mapped),
        claimed_gpu_share=_share(claim.vram_bytes, claim.size_bytes) if claim else None,
    )


def _with_usage(memory: Memory, budget: Budget | None, load: Load) -> Memory:
    vram, ram = budget or (None, None)
    logged = {buffer.kind for buffer in load.buffers} == {"weights", "kv", "compute"}
    if logged:
        vram, in_ram = _logged(load, on_gpu=True), _logged(load, on_gpu=False)
        # The log gives the mapped span, which can take in weights that went to a GPU.
        ram = Usage((ram or in_ram).weight_bytes, in_ram.kv_bytes, in_ram.compute_bytes)
    return replace_fields(memory, vram=vram, ram=ram, estimate=not logged)


def _logged(load: Load, *, on_gpu: bool) -> Usage:
    def sum_of(kind: str) -> int:
        return sum(b.size_bytes for b in load.buffers if b.kind == kind and b.on_gpu == on_gpu)

    return Usage(sum_of("weights"), sum_of("kv"), sum_of("compute"))


def _share(part: int, whole: int) -> float | None:
    return round(min(part / whole, 1.0), 3) if whole > 0 else None
