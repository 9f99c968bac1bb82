"""What a model would take before it is loaded, and the settings to load it with."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from spilltop.diagnosis.memory import search
from spilltop.diagnosis.memory.budget import Budget, budget_of
from spilltop.diagnosis.memory.room import Room
from spilltop.diagnosis.memory.settings import ALL_LAYERS, Settings
from spilltop.diagnosis.memory.shape import Shape
from spilltop.diagnosis.memory.split import Split, split_for

_LONGEST_TOKENS = 1 << 24  # Llama 4 Scout's ten million is the most yet.


@dataclass(frozen=True)
class Forecast:
    settings: Settings
    """As asked, with every layer on the GPU and the trained context where nothing was."""
    split: Split
    budget: Budget
    fits: bool
    largest_context_tokens: int | None
    """With the other settings as asked. None if no context is short enough."""
    advised: Settings | None
    """None if the model cannot run here."""


def forecast(shape: Shape, asked: Settings, room: Room, ram_bytes: int | None) -> Forecast:
    """`room` may have no GPU in it. With `ram_bytes` None, RAM is taken to suffice."""
    gpus = len(room.gpu_bytes)
    trained = min(shape.trained_context_tokens, _LONGEST_TOKENS) or search.SMALLEST_CONTEXT_TOKENS
    layers = ALL_LAYERS if asked.gpu_layers is None else asked.gpu_layers
    settings = replace(
        asked, context_tokens=asked.context_tokens or trained, gpu_layers=layers if gpus else 0
    )

    def fitted(settings: Settings) -> Settings | None:
        ram = budget_of(split_for(shape, settings), settings, gpus).ram
        in_ram = ram_bytes is None or ram.total_bytes <= ram_bytes
        return search.fitted(shape, settings, room) if in_ram else None

    step = search.CONTEXT_STEP_TOKENS
    sizes = [trained, *range((trained - 1) // step * step, 0, -step)]
    place = bisect_left(sizes, True, key=lambda n: bool(fitted(search.with_context(settings, n))))
    longest = search.with_context(settings, sizes[place]) if place < len(sizes) else None
    advised = fitted(settings)
    fits = advised is not None
    if not advised and longest and sizes[place] >= min(search.SMALLEST_CONTEXT_TOKENS, trained):
        advised = fitted(longest)
    if not advised and gpus:
        modest = search.with_context(settings, min(search.MODEST_CONTEXT_TOKENS, trained))
        advised = fitted(
            search.best_placement(shape, settings if asked.context_tokens else modest, room)
        )
    split = split_for(shape, settings)
    largest = longest.context_tokens if longest else None
    return Forecast(settings, split, budget_of(split, settings, gpus), fits, largest, advised)
