"""Rules about a GPU and its bus."""

MODULES = (
    "gpu_lost",
    "op_on_cpu",
    "pcie_bound",
    "pcie_link",
    "gpu_throttled",
    "gpu_contention",
    "gpu_starved",
)
