"""Which stretches of a very long log of GPU meters are worth diagnosing."""

from collections.abc import Callable

from spilltop.probes.readings.gpu import Gpu
from spilltop.probes.saved.text import Selection

_WHOLE_CHARACTERS = 1 << 20
_BLOCK_CHARACTERS = 4 << 10  # half a minute of one GPU's rows
_PERCENT_STEP = 34
_CLOCK_STEP_MHZ = 500
_TRAFFIC_STEP_BYTES = 1 << 29


def selection_by_meters(gpu_in: Callable[[str], Gpu | None]) -> Selection:
    """A block goes by its last row, rounded so coarsely that noise makes few kinds."""

    def kind_of(block: str) -> tuple[object, ...] | None:
        gpu = gpu_in(block.rstrip("\n").rpartition("\n")[2])
        if gpu is None:
            return None
        traffic = max(gpu.pcie_rx_bytes_per_s or 0, gpu.pcie_tx_bytes_per_s or 0)
        return (
            gpu.card.index,
            gpu.throttles,
            gpu.link,
            None if gpu.sm_percent is None else gpu.sm_percent // _PERCENT_STEP,
            (gpu.mem_percent or 0) // _PERCENT_STEP,
            (gpu.sm_clock_mhz or 0) // _CLOCK_STEP_MHZ,
            int(traffic // _TRAFFIC_STEP_BYTES).bit_length(),
        )

    return Selection(_WHOLE_CHARACTERS, _BLOCK_CHARACTERS, kind_of)
