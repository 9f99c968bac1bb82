"""Every rule, in the order that breaks a tie for the verdict. A new one takes a file and a line."""

from importlib import import_module

from spilltop.diagnosis.rules.base import Rule

_MODULES = (
    "gpu_lost",
    "thrashing",
    "server_stalled",
    "cpu_fallback",
    "driver_spill",
    "vram_contention",
    "partial_offload",
    "op_on_cpu",
    "pcie_bound",
    "pcie_link",
    "gpu_throttled",
    "gpu_contention",
    "cpu_quota",
    "threads_oversubscribed",
    "cpu_contention",
    "reload_churn",
    "prompt_cache_miss",
    "queueing",
    "small_batch",
    "gpu_starved",
    "threads_underused",
    "ram_tight",
    "slow_build",
    "context_oversized",
    "needless_split",
)

RULES: tuple[Rule, ...] = tuple(import_module(f"{__name__}.{name}").RULE for name in _MODULES)
