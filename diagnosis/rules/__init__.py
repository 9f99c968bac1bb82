"""Every rule, in the order that breaks a tie for the verdict. A new one takes a file and a line."""

from importlib import import_module

from spilltop.diagnosis.rules.base import Rule

_MODULES = (
    "gpu.gpu_lost",
    "memory.thrashing",
    "requests.server_stalled",
    "memory.cpu_fallback",
    "memory.driver_spill",
    "memory.vram_contention",
    "memory.partial_offload",
    "gpu.op_on_cpu",
    "gpu.pcie_bound",
    "gpu.pcie_link",
    "gpu.gpu_throttled",
    "gpu.gpu_contention",
    "cpu.cpu_quota",
    "cpu.threads_oversubscribed",
    "cpu.cpu_contention",
    "requests.reload_churn",
    "requests.prompt_cache_miss",
    "requests.queueing",
    "requests.small_batch",
    "gpu.gpu_starved",
    "cpu.threads_underused",
    "memory.ram_tight",
    "cpu.slow_build",
    "memory.context_oversized",
    "memory.needless_split",
)

RULES: tuple[Rule, ...] = tuple(import_module(f"{__name__}.{name}").RULE for name in _MODULES)
