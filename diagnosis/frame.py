"""What the diagnosis says of one moment. Encoded as JSON, it is the public contract.

Units are in the names, and None means unknown. Times are seconds since the epoch.
"""

from typing import Literal

from msgspec import Struct, field

from spilltop.probes.readings.gpu import GpuProcess, GpuState, Link, Throttle, Vendor
from spilltop.probes.readings.sample import Kind
from spilltop.probes.readings.source import SourceStatus
from spilltop.probes.readings.system import Resource

Phase = Literal["loading", "idle", "sleeping", "prefill", "decode", "mixed", "stalled", "unknown"]
WorkPhase = Literal["prefill", "decode"]
ProfiledPhase = WorkPhase | Literal["unknown"]
PlacementSource = Literal["log", "mapping", "flags", "vram", "ollama", "devices"]
PhaseSource = Literal["slots", "metrics", "health", "process", "writes", "symbols", "gpu"]
Severity = Literal["info", "warning", "critical"]
SymbolClass = Literal["weights", "attention", "sampling", "barrier", "gpu-wait", "paging", "other"]

WORKING: frozenset[Phase] = frozenset({"prefill", "decode", "mixed"})
SEVERITY_RANK: dict[Severity, int] = {"info": 0, "warning": 1, "critical": 2}


class Finding(Struct, frozen=True):
    id: str
    severity: Severity
    pid: int | None
    title: str
    evidence: tuple[str, ...]
    fix: str
    fix_flags: tuple[str, ...] = ()
    """llama-server arguments that apply the fix, in place of any of the same name."""
    caused_by: str | None = None
    raised_time: float = 0.0


class Verdict(Struct, frozen=True):
    """The root cause, or what bounds the speed when nothing is wrong."""

    level: Severity | Literal["ok", "waiting"]
    label: str
    """One or two words in capitals: OFFLOAD."""
    title: str
    evidence: tuple[str, ...] = ()
    fix: str = ""
    finding_id: str | None = None
    age_s: float | None = None
    """How long ago the work that it rests on ended. None while the server works."""
    checked: tuple[str, ...] = ()
    """The ids of the rules that looked and found nothing."""
    unchecked: dict[str, str] = {}
    """The ids of the rules that could not tell, with the reason."""

    @property
    def unchecked_by_reason(self) -> dict[str, list[str]]:
        rule_ids: dict[str, list[str]] = {}
        for rule_id, reason in self.unchecked.items():
            rule_ids.setdefault(reason, []).append(rule_id)
        return rule_ids


class Pressure(Struct, frozen=True):
    some_percent: float | None = None
    full_percent: float | None = None


class PagingRates(Struct, frozen=True):
    swap_in_bytes_per_s: float | None = None
    swap_out_bytes_per_s: float | None = None
    refault_bytes_per_s: float | None = None


class Placement(Struct, frozen=True):
    """Where the weights are. Layers are counted as llama.cpp does: blocks, plus the output."""

    gpu_layers: int | None
    total_layers: int | None
    cpu_weight_bytes: int | None
    """Weights that the CPU computes with. Lookup tables, which always stay there, are left out."""
    source: PlacementSource
    """What decided. `devices` means that the server has no GPU in use at all."""
    estimate: bool = False
    gpu_weight_bytes: int | None = None
    cpu_expert_layers: int = 0
    """Layers that count as on the GPU, yet keep their experts on the CPU."""


class Usage(Struct, frozen=True):
    weight_bytes: int = 0
    kv_bytes: int = 0
    compute_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.kv_bytes + self.compute_bytes


class Memory(Struct, frozen=True):
    vram: Usage | None = None
    ram: Usage | None = None
    estimate: bool = True
    """False when the figures are the log's own."""
    vram_held_bytes: int | None = None
    """What the driver says that the server holds, over all GPUs."""
    resident_bytes: int | None = None
    swapped_bytes: int | None = None
    limit_bytes: int | None = None
    model_resident_share: float | None = None
    """How much of the mapped model is in RAM."""
    claimed_gpu_share: float | None = None
    """The split that `ollama ps` reports."""


class ThreadLoad(Struct, frozen=True):
    tid: int
    name: str
    cpu_percent: float


class CpuUse(Struct, frozen=True):
    cpus_used: float | None = None
    cpus_allowed: float | None = None
    cpus_waiting: float | None = None
    """Threads ready to run with no CPU free, on average."""
    faults_per_s: float | None = None
    major_faults_per_s: float | None = None
    disk_read_bytes_per_s: float | None = None
    instructions_per_cycle: float | None = None
    backend_stall_percent: float | None = None
    branch_miss_percent: float | None = None
    threads: tuple[ThreadLoad, ...] = ()
    """The busiest ones."""


class Hotspot(Struct, frozen=True):
    symbol: str
    library: str
    symbol_class: SymbolClass = field(name="class")
    share: float


class PhaseProfile(Struct, frozen=True):
    tool: str
    samples: int
    summary: str
    """Whether the CPU computes or waits for the GPU, in a line."""
    class_shares: dict[SymbolClass, float]
    hotspots: tuple[Hotspot, ...]


class Request(Struct, frozen=True):
    task: int
    start_time: float
    slot: int | None = None
    finished: bool = False
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    prefilled_tokens: int | None = None
    """The part of the prompt that had to be computed."""
    decoded_tokens: int | None = None
    context_used_tokens: int | None = None
    queued_s: float | None = None
    """How long it waited for a slot, at least."""
    first_token_s: float | None = None
    prefill_tokens_per_s: float | None = None
    decode_tokens_per_s: float | None = None
    exact: bool = False
    """Whether the timings are the server's own, rather than the poll's."""


class Measure(Struct, frozen=True):
    before: float | None
    after: float | None


class Comparison(Struct, frozen=True):
    """This run of a server against the one that it replaced."""

    changed_flags: dict[str, tuple[str | None, str | None]]
    """Each setting's value before and after. None is a flag that was not given."""
    prefill_tokens_per_s: Measure
    decode_tokens_per_s: Measure
    first_token_s: Measure
    gpu_layers: Measure
    cpu_weight_bytes: Measure
    like_depth: bool = False
    """Whether the decode speeds were taken at a like context depth."""


class ServerFrame(Struct, frozen=True):
    pid: int | None
    kind: Kind
    verdict: Verdict
    program: str = ""
    version: str | None = None
    address: str | None = None
    model: str | None = None
    quant: str | None = None
    backend: str | None = None
    flags: dict[str, str] = {}
    context_tokens: int | None = None
    slots: int | None = None
    busy_slots: int | None = None
    queued_requests: int | None = None
    kv_used_share: float | None = None
    preemptions_per_s: float | None = None
    gpu_indices: tuple[int, ...] = ()
    phase: Phase = "unknown"
    phase_source: PhaseSource | None = None
    phase_inferred: bool = False
    phase_elapsed_s: float | None = None
    decode_tokens_per_s: float | None = None
    prefill_tokens_per_s: float | None = None
    prefill_progress: float | None = None
    prefill_left_s: float | None = None
    recent_tokens_per_s: dict[WorkPhase, float] = {}
    """The speed of each phase when it last ran. It outlasts the request."""
    placement: Placement | None = None
    memory: Memory = Memory()
    cpu: CpuUse = CpuUse()
    pressure: dict[Resource, Pressure] = {}
    """Of the server's cgroup. Empty when it has none of its own."""
    paging: PagingRates = PagingRates()
    hotspots: tuple[Hotspot, ...] = ()
    """Of the phase that runs now, or that ran last."""
    hotspots_phase: ProfiledPhase | None = None
    profiles: dict[ProfiledPhase, PhaseProfile] = {}
    requests: tuple[Request, ...] = ()
    """The most recent ones, newest last."""
    request_gaps: dict[str, str] = {}
    """Fields of a request that this server does not give, with what would supply them."""
    comparison: Comparison | None = None


class GpuFrame(Struct, frozen=True):
    index: int
    name: str
    vendor: Vendor
    state: GpuState = "ok"
    simulated: bool = False
    unified: bool = False
    driver_version: str | None = None
    sm_percent: float | None = None
    mem_percent: float | None = None
    pcie_rx_bytes_per_s: float | None = None
    pcie_tx_bytes_per_s: float | None = None
    pcie_capacity_bytes_per_s: float | None = None
    link: Link | None = None
    max_link: Link | None = None
    vram_total_bytes: int | None = None
    vram_used_bytes: int | None = None
    vram_free_bytes: int | None = None
    spilled_bytes: int | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    temperature_c: float | None = None
    sm_clock_mhz: int | None = None
    mem_clock_mhz: int | None = None
    throttles: tuple[Throttle, ...] | None = None
    processes: tuple[GpuProcess, ...] | None = None


class HostFrame(Struct, frozen=True):
    cpu_name: str = ""
    cpus: int = 1
    cpus_used: float | None = None
    ram_total_bytes: int | None = None
    ram_available_bytes: int | None = None
    swap_used_bytes: int | None = None
    paging: PagingRates = PagingRates()


class Frame(Struct, frozen=True, kw_only=True):
    schema: int = 1
    time: float
    elapsed_s: float
    """Since the first Frame. Unlike `time`, it never jumps."""
    verdict: Verdict
    """The gravest of the servers' verdicts, or the machine's when there is no server."""
    servers: tuple[ServerFrame, ...] = ()
    gpus: tuple[GpuFrame, ...] = ()
    host: HostFrame | None = None
    pressure: dict[Resource, Pressure] = {}
    findings: tuple[Finding, ...] = ()
    """Root causes first, then by severity."""
    sources: tuple[SourceStatus, ...] = ()
