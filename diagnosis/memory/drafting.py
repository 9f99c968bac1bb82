"""What drafting costs in VRAM, and where the weights could go with less of it."""

from dataclasses import replace

from spilltop.diagnosis.memory.budget import budget_of
from spilltop.diagnosis.memory.drafter import drafter_of
from spilltop.diagnosis.memory.room import Room
from spilltop.diagnosis.memory.search import all_on_gpu, best_placement, fitted
from spilltop.diagnosis.memory.settings import Settings
from spilltop.diagnosis.memory.shape import Shape
from spilltop.diagnosis.memory.split import Split


def drafting_bytes(split: Split, settings: Settings, gpus: int = 1) -> int | None:
    """The VRAM that would be freed without it. None without it, or its model's header."""
    if drafter_of(split, settings) is None:
        return None
    without = budget_of(split, replace(settings, drafting=None), gpus)
    return budget_of(split, settings, gpus).vram.total_bytes - without.vram.total_bytes


def without_drafting(
    shape: Shape, settings: Settings, room: Room, by_experts: bool = True
) -> Settings:
    """With the best placement that this leaves room for."""
    return best_placement(shape, replace(settings, drafting=None), room, by_experts)


def with_fewer_drafts(shape: Shape, settings: Settings, room: Room) -> Settings | None:
    """The most drafted tokens, short of now, that let every layer fit. Only recurrent state
    grows with them, so for other models there is none."""
    drafting, whole = settings.drafting, all_on_gpu(settings)
    if drafting is None or fitted(shape, whole, room):
        return None
    for tokens in range(min(drafting.tokens - 1, 16), 0, -1):
        fewer = replace(whole, drafting=replace(drafting, tokens=tokens))
        if found := fitted(shape, fewer, room):
            return found
    return None
