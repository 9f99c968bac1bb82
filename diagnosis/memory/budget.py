"""What a split costs in VRAM and RAM, and what decoding a token reads from each."""

from functools import lru_cache
from typing import NamedTuple

from spilltop.diagnosis.frame.memory import Usage
from spilltop.diagnosis.memory.settings import CACHE_TYPE_BYTES, Settings
from spilltop.diagnosis.memory.shape import Layer, Shape
from spilltop.diagnosis.memory.split import Split

_CELL_PADDING = 256
_FLOAT = 4
_MASK = 4 + 2  # The attention mask is held as f32 and again as f16.


class Budget(NamedTuple):
    vram: Usage
    ram: Usage

    @property
    def kv_bytes(self) -> int:
        return self.vram.kv_bytes + self.ram.kv_bytes


@lru_cache(maxsize=16)
def budget_of(split: Split, settings: Settings, gpus: int = 1) -> Budget:
    shape = split.shape
    kv = [kv_bytes(layer, settings) for layer in shape.layers]
    gpu_kv = sum(kv[n] for n in split.on_gpu) if settings.kv_on_gpu else 0
    ram_weights = split.cpu_weight_bytes + shape.lookup_bytes
    if len(shape.layers) - 1 not in split.on_gpu:
        ram_weights -= shape.tied_bytes
    compute = compute_bytes(split, settings, with_output=True)
    if not split.on_gpu:
        return Budget(Usage(), Usage(ram_weights, sum(kv), compute))
    compute += (gpus - 1) * compute_bytes(split, settings, with_output=False)
    inputs = _FLOAT * settings.ubatch * (_mask_cells(shape, settings) + 2 * shape.width)
    return Budget(
        Usage(split.gpu_weight_bytes, gpu_kv, compute), Usage(ram_weights, sum(kv) - gpu_kv, inputs)
    )


def kv_bytes(layer: Layer, settings: Settings) -> int:
    """The layer's cache for all slots, its recurrent state included."""
    cells = _cells(layer.window_tokens, settings) * settings.pools
    return int(cells * _cell_bytes(layer, settings)) + layer.state_bytes * settings.slots


def compute_bytes(split: Split, settings: Settings, *, with_output: bool) -> int:
    """One device's scratch buffer: an estimate of the widest point in the graph."""
    shape = split.shape
    cells = _cells(None, settings)
    if settings.flash_attention:
        attention = _MASK * _mask_cells(shape, settings)
    else:
        attention = _FLOAT * (shape.heads * cells + _mask_cells(shape, settings))
    feed_forward = _FLOAT * (3 * shape.feed_forward_width + cells)
    block = settings.ubatch * (max(attention, feed_forward) + 2 * _FLOAT * shape.width)
    if split.on_gpu:  # Prefill copies the CPU's weights to the GPU, a third of a block at a time.
        blocks = enumerate(shape.layers[:-1])
        block += max(layer.weight_bytes - split.gpu_bytes(n) for n, layer in blocks) // 3
    logits = settings.ubatch * _FLOAT * (shape.vocabulary + shape.width)
    return max(block, logits) if with_output else block


@lru_cache(maxsize=32)
def active_bytes(split: Split, settings: Settings, context_used_tokens: int) -> tuple[int, int]:
    """What one decoded token reads on the GPUs and on the CPU."""
    gpu = cpu = 0.0
    idle_share = 1 - split.shape.active_expert_share
    for number, layer in enumerate(split.shape.layers):
        on_gpu = number in split.on_gpu
        weights = layer.weight_bytes - layer.projector_bytes - idle_share * layer.expert_bytes
        kept = split.kept_bytes[number]
        on_cpu = kept - idle_share * min(kept, layer.expert_bytes) if on_gpu else weights
        tokens = min(context_used_tokens, layer.window_tokens or context_used_tokens)
        cache = tokens * _cell_bytes(layer, settings) + layer.state_bytes
        cache_on_gpu = cache if on_gpu and settings.kv_on_gpu else 0
        gpu += max(weights - on_cpu, 0) + cache_on_gpu
        cpu += on_cpu + cache - cache_on_gpu
    return round(gpu), round(cpu)


def _cell_bytes(layer: Layer, settings: Settings) -> float:
    return (
        layer.key_elements * CACHE_TYPE_BYTES[settings.cache_type_k]
        + layer.value_elements * CACHE_TYPE_BYTES[settings.cache_type_v]
    )


def _cells(window_tokens: int | None, settings: Settings) -> int:
    """In one pool."""
    cells = settings.slot_context_tokens or 0
    if window_tokens and not settings.swa_full:
        cells = min(cells, window_tokens * (settings.slots // settings.pools) + settings.ubatch)
    return -(-cells // _CELL_PADDING) * _CELL_PADDING


def _mask_cells(shape: Shape, settings: Settings) -> int:
    windows = {layer.window_tokens for layer in shape.layers if layer.key_elements}
    return sum(_cells(window, settings) for window in windows)
