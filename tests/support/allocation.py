"""What llama.cpp allocates for a blueprint, worked out with none of spilltop's memory model.

tests/live/test_allocation.py holds this arithmetic against llama.cpp's own plan for a load.
"""

import re
from dataclasses import dataclass

from tests.support.blueprints import Blueprint

ELEMENT_BYTES = {"f32": 4, "f16": 2, "q8_0": 34 / 32, "q5_1": 24 / 32, "q4_0": 18 / 32}
FULL_ATTENTION_EVERY = {"gemma3": 6, "gemma3n": 5, "gpt-oss": 2}
FLOAT = 4


@dataclass(frozen=True)
class Allocation:
    blueprint: Blueprint
    flags: dict
    fitted_layers: int | None = None
    fitted_experts: int = 0
    """How many of the last blocks --fit left the experts of on the CPU."""

    @property
    def gpu_layers(self):
        """The last blocks, and the output layer after them."""
        total = self.blueprint.blocks + 1
        asked = self.fitted_layers
        if asked is None:
            on_cpu = self.flags.get("--device") == "none"
            asked = 0 if on_cpu else self._number("--n-gpu-layers", total)
        return range(max(total - asked, 0), total)

    @property
    def tensors_on_cpu(self):
        return [tensor for tensor in self.blueprint.reading().tensors if self._on_cpu(tensor.name)]

    @property
    def ram_weight_bytes(self):
        return sum(tensor.size_bytes for tensor in self.tensors_on_cpu)

    @property
    def vram_weight_bytes(self):
        sizes = {tensor.name: tensor.size_bytes for tensor in self.blueprint.reading().tensors}
        copied = sizes["token_embd.weight"] if self.blueprint.tied and self.gpu_layers else 0
        return sum(sizes.values()) - self.ram_weight_bytes + copied

    @property
    def vram_cache_bytes(self):
        if "--no-kv-offload" in self.flags:
            return 0
        return sum(map(self._cache_bytes, self.gpu_layers[:-1]))

    @property
    def ram_cache_bytes(self):
        return sum(map(self._cache_bytes, range(self.blueprint.blocks))) - self.vram_cache_bytes

    def compute_bytes(self, with_output=True):
        """One device's: the widest tensor of a micro-batch, the mask, and five hidden states."""
        model, cells = self.blueprint, self._cells()
        flash = self.flags.get("--flash-attn") != "off"
        widest = model.vocabulary if with_output else 3 * model.feed_forward
        if not flash:
            widest = max(widest, model.heads * cells)
        mask = cells * (2 if flash else FLOAT)
        return self._number("--ubatch-size", 512) * (FLOAT * (widest + 5 * model.width) + mask)

    def vram_bytes(self, gpus):
        if not self.gpu_layers:
            return 0
        compute = self.compute_bytes() + (gpus - 1) * self.compute_bytes(with_output=False)
        return self.vram_weight_bytes + self.vram_cache_bytes + compute

    def _number(self, flag, default):
        return int(self.flags.get(flag, default))

    def _on_cpu(self, name):
        blocks = self.blueprint.blocks
        layer = int(name.split(".")[1]) if name.startswith("blk.") else blocks
        first_moved = blocks if "--cpu-moe" in self.flags else self._number("--n-cpu-moe", 0)
        overrides = (each.split("=") for each in self.flags.get("--override-tensor", "").split(","))
        return (
            "token_embd" in name
            or layer not in self.gpu_layers
            or ("_exps" in name and not first_moved <= layer < blocks - self.fitted_experts)
            or any(each[-1] == "CPU" and re.search(each[0], name) for each in overrides)
        )

    @property
    def _pools(self):
        return 1 if "--kv-unified" in self.flags else self._number("--parallel", 1)

    def _cells(self, window=None):
        cells = self._number("--ctx-size", 0) // self._pools
        if window and "--swa-full" not in self.flags:
            sharing = self._number("--parallel", 4) // self._pools
            cells = min(cells, window * sharing + self._number("--ubatch-size", 512))
        return cells + -cells % 256

    def _cache_bytes(self, block):
        model = self.blueprint
        extra, every = model.extra, FULL_ATTENTION_EVERY.get(model.architecture, 1)
        if block >= model.blocks - extra.get("attention.shared_kv_layers", 0):
            return 0
        kv_heads = extra.get("attention.head_count_kv", (model.kv_heads,) * model.blocks)[block]
        if not kv_heads:
            inner, state = extra["ssm.inner_size"], extra["ssm.state_size"]
            history = (extra["ssm.conv_kernel"] - 1) * (
                inner + 2 * extra["ssm.group_count"] * state
            )
            return FLOAT * (history + inner * state) * self._number("--parallel", 4)
        halves = "k" if "attention.kv_lora_rank" in extra else "kv"
        element = sum(ELEMENT_BYTES[self.flags.get(f"--cache-type-{h}", "f16")] for h in halves)
        cells = self._cells(extra["attention.sliding_window"] if (block + 1) % every else None)
        return int(self._pools * cells * kv_heads * model.head_size * element)
