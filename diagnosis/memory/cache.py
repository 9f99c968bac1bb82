"""The size of the KV cache, and of recurrent state."""

from spilltop.diagnosis.memory.settings import CACHE_TYPE_BYTES, Settings
from spilltop.diagnosis.memory.shape import Layer

_CELL_PADDING = 256


def kv_bytes(layer: Layer, settings: Settings) -> int:
    """The layer's cache for all slots, its recurrent state included."""
    drafting = settings.drafting
    states = settings.slots * (1 + (drafting.tokens if drafting and drafting.keeps_states else 0))
    cells = pool_cells(layer.window_tokens, settings) * settings.pools
    return int(cells * cell_bytes(layer, settings)) + layer.state_bytes * states


def cell_bytes(layer: Layer, settings: Settings) -> float:
    return (
        layer.key_elements * CACHE_TYPE_BYTES[settings.cache_type_k]
        + layer.value_elements * CACHE_TYPE_BYTES[settings.cache_type_v]
    )


def pool_cells(window_tokens: int | None, settings: Settings) -> int:
    cells = settings.slot_context_tokens or 0
    if window_tokens and not settings.swa_full:
        cells = min(cells, window_tokens * (settings.slots // settings.pools) + settings.ubatch)
    return -(-cells // _CELL_PADDING) * _CELL_PADDING
