"""The GPUs and the room that a model not yet loaded would get."""

from collections.abc import Sequence

from spilltop.diagnosis.memory.room import Room, free_bytes, room_before_loading
from spilltop.probes.readings.gpu import Gpu


def usable_gpus(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Those with a known amount free. Like llama.cpp, an integrated one only for want of others."""
    readable = [gpu for gpu in gpus if free_bytes(gpu) is not None]
    return [gpu for gpu in readable if not gpu.card.unified] or readable


def room_on(gpus: Sequence[Gpu]) -> Room:
    return room_before_loading([free_bytes(gpu) or 0 for gpu in usable_gpus(gpus)])
