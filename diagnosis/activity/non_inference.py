"""What moves a GPU's meters without being inference, for when no server tells the phase."""

from spilltop.diagnosis.text import GIB
from spilltop.probes.readings.gpu import Gpu

LOAD_GROWTH_BYTES = GIB  # Work allocates less than this at once.
UPLOAD_BYTES_PER_S = 2e8
UPLOAD_MEM_PERCENT = 5
IDLE_MEMORY_CLOCKS_MHZ = (405, 810)
DESKTOP_SM_PERCENT = 50


class LoadWatch:
    """A load takes its VRAM at once, and lasts until as many bytes have crossed the bus."""

    def __init__(self) -> None:
        self._used_bytes: int | None = None
        self._unfilled_bytes = 0.0

    def is_loading(self, gpus: list[Gpu], duration_s: float) -> bool:
        known = [gpu.vram_used_bytes for gpu in gpus if gpu.vram_used_bytes is not None]
        used = sum(known) if known else None
        growth = 0 if used is None or self._used_bytes is None else used - self._used_bytes
        self._used_bytes = used
        if any((gpu.mem_percent or 0) > UPLOAD_MEM_PERCENT for gpu in gpus):
            self._unfilled_bytes = 0
            return False
        if growth >= LOAD_GROWTH_BYTES:
            self._unfilled_bytes += growth
        rx = sum(gpu.pcie_rx_bytes_per_s or 0 for gpu in gpus)
        filling = self._unfilled_bytes > 0 and rx >= UPLOAD_BYTES_PER_S
        self._unfilled_bytes = max(self._unfilled_bytes - rx * duration_s, 0)
        return filling or growth >= LOAD_GROWTH_BYTES


def draws_a_desktop(gpu: Gpu) -> bool:
    """At its idle memory clock, a card is a quarter busy with a scrolling page."""
    light = gpu.sm_percent is not None and gpu.sm_percent < DESKTOP_SM_PERCENT
    quiet = (gpu.pcie_rx_bytes_per_s or 0) < UPLOAD_BYTES_PER_S
    return light and quiet and gpu.mem_clock_mhz in IDLE_MEMORY_CLOCKS_MHZ
