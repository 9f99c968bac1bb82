"""Questions about settings that are not running yet."""

from collections.abc import Sequence
from dataclasses import replace

from spilltop.diagnosis.memory.footprint import Footprint
from spilltop.diagnosis.memory.room import Room, free_bytes, room_before_loading
from spilltop.diagnosis.memory.search import best_placement, fits, speed_up
from spilltop.diagnosis.memory.settings import Settings
from spilltop.probes.readings.gpu import Gpu

LARGE_UBATCHES = (4096, 2048, 1024)
LARGEST_UBATCH = 8192  # Worth its memory only to someone who has tried the others.
KEPT_DECODE_SPEED = 0.9  # Making room for a batch may cost this much of decode, and no more.


def usable_gpus(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Those with a known amount free. Like llama.cpp, an integrated one only for want of others."""
    readable = [gpu for gpu in gpus if free_bytes(gpu) is not None]
    return [gpu for gpu in readable if not gpu.card.unified] or readable


def room_on(gpus: Sequence[Gpu]) -> Room:
    return room_before_loading([free_bytes(gpu) or 0 for gpu in usable_gpus(gpus)])


def larger_ubatch(footprint: Footprint, by_experts: bool = True) -> Settings | None:
    """With a larger micro-batch, and the placement that makes room for it."""
    split, now, room = footprint.split, footprint.settings, footprint.room
    if split is None or room is None:
        return None
    sizes = [size for size in LARGE_UBATCHES if size > now.ubatch] or [LARGEST_UBATCH]
    for size in sizes if now.ubatch < LARGEST_UBATCH else ():
        after = replace(now, ubatch=size, batch=max(size, now.batch))
        if footprint.places_at_each_load:
            by_fit = replace(room, margin_bytes=now.fit_margin_bytes or 0)
            if (
                speed_up(split, now, best_placement(split.shape, after, by_fit))
                >= KEPT_DECODE_SPEED
            ):
                return after
            continue
        if now.placed_by_server or not fits(split.shape, after, room):
            after = best_placement(split.shape, after, room, by_experts)
        if speed_up(split, now, after) >= KEPT_DECODE_SPEED:
            return after
    return None
