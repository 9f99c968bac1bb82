"""How a model's layers are divided between the GPUs and the CPU."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from spilltop.diagnosis.memory.settings import ALL_LAYERS, Settings
from spilltop.diagnosis.memory.shape import Shape, is_expert

# A pattern comes from another process. These limits keep its matching from taking for ever.
_REPEATED_GROUP = re.compile(r"\)[*+{]")
_MAX_REPEATS = 4
_MAX_CHOICES = 12
_MAX_NAME_LENGTH = 64
_DENSE_FEED_FORWARD = re.compile(r"\.ffn_(up|down|gate)\.")


@dataclass(frozen=True)
class Split:
    shape: Shape
    on_gpu: range
    kept_bytes: tuple[int, ...]
    """For each layer, the weights that stay on the CPU even if it is on a GPU: experts first."""

    def gpu_bytes(self, layer: int) -> int:
        on_gpu = layer in self.on_gpu
        return self.shape.layers[layer].weight_bytes - self.kept_bytes[layer] if on_gpu else 0

    @property
    def gpu_weight_bytes(self) -> int:
        return sum(map(self.gpu_bytes, self.on_gpu))

    @property
    def cpu_weight_bytes(self) -> int:
        return sum(layer.weight_bytes for layer in self.shape.layers) - self.gpu_weight_bytes

    @property
    def cpu_expert_layers(self) -> int:
        layers = self.shape.layers
        return sum(1 for n in self.on_gpu if self.kept_bytes[n] and layers[n].expert_bytes)

    def holding(self, gpu_weight_bytes: int) -> "Split":
        """Cut down to this much on the GPUs. As --fit does, it moves the last experts first."""
        excess = self.gpu_weight_bytes - gpu_weight_bytes
        kept = list(self.kept_bytes)
        for experts_only in (True, False):
            for number in reversed(self.on_gpu):
                layer = self.shape.layers[number]
                movable = layer.expert_bytes if experts_only else layer.weight_bytes
                moved = max(0, min(excess, movable - kept[number]))
                kept[number] += moved
                excess -= moved
        return Split(self.shape, self.on_gpu, tuple(kept))


def split_for(shape: Shape, settings: Settings, *, output_last: bool = False) -> Split:
    """What the flags ask for. Builds before 2026 gave the GPU the output layer last, not first."""
    total = len(shape.layers)
    count = min(total, ALL_LAYERS if settings.gpu_layers is None else settings.gpu_layers)
    end = total - 1 if output_last and count < total else total
    kept = _kept_bytes(shape, settings.n_cpu_moe, settings.n_cpu_ffn, settings.cpu_patterns)
    return Split(shape, range(end - count, end), kept)


@lru_cache(maxsize=16)
def _kept_bytes(
    shape: Shape, n_cpu_moe: int, n_cpu_ffn: int, patterns: tuple[str, ...]
) -> tuple[int, ...]:
    kept = [layer.expert_bytes if n < n_cpu_moe else 0 for n, layer in enumerate(shape.layers)]
    expressions = _compiled(patterns)
    for tensor in shape.model.tensors if expressions or n_cpu_ffn else ():
        layer = shape.layer_of(tensor)
        if layer is None or (layer < n_cpu_moe and is_expert(tensor)):
            continue
        name = tensor.name[:_MAX_NAME_LENGTH]
        dense = layer < n_cpu_ffn and _DENSE_FEED_FORWARD.search(name)
        if dense or any(expression.search(name) for expression in expressions):
            kept[layer] += tensor.size_bytes
    return tuple(min(layer.weight_bytes, kept[n]) for n, layer in enumerate(shape.layers))


def _compiled(patterns: tuple[str, ...]) -> list[re.Pattern[str]]:
    expressions = []
    for pattern in patterns:
        is_safe = (
            sum(map(pattern.count, "*+{")) <= _MAX_REPEATS
            and sum(map(pattern.count, "(?")) <= _MAX_CHOICES
            and not _REPEATED_GROUP.search(pattern)
        )
        if is_safe:
            with suppress(re.error, OverflowError):
                expressions.append(re.compile(pattern))
    return expressions
