"""The least speed that GPUs should give a model of which only the VRAM that it holds is known."""

from collections.abc import Sequence

from spilltop.diagnosis.memory.devices import Holding
from spilltop.diagnosis.speed.hardware import gpu_device
from spilltop.probes.readings.system import Host

# Reasoned, and wide: a dense model with a full cache, at a third of the bandwidth, on slow kernels.
_SLOWER_THAN_PEAK = 3
_LAYERS_S = 0.012


def least_tokens_per_s(holdings: Sequence[Holding], host: Host) -> float | None:
    reading_s = 0.0
    for holding in holdings:
        device, held_bytes = gpu_device(holding.gpu, host), holding.at_most_bytes
        if device is None or device.guessed or not held_bytes:
            return None
        reading_s += held_bytes / device.bytes_per_s
    return 1 / (_SLOWER_THAN_PEAK * reading_s + _LAYERS_S) if holdings else None
