"""Rebuilds a model's header from the dump of it in a log. Its tensors' sizes are estimates."""

import re

from msgspec.structs import replace

from spilltop.probes.logs.lines import DECIMAL, to_float
from spilltop.probes.logs.load_facts import size_bytes
from spilltop.probes.readings.log import Load
from spilltop.probes.readings.model import MAX_BLOCKS, Model, Scalar, Tensor

_KEY = re.compile(r"llama_model_loader: - kv +\d+: +([\w.-]{1,80}) +(\S+) += (.*)")
_SUMMARY = re.compile(r"(?:print_info|llm_load_print_meta): ([\w. ]{1,30}?) += (.*)")
_OLLAMA = re.compile(r'msg="" architecture=(\S+) file_type=(\S+) name=(?:"([^"]*)"|(\S+))')
_REPEATING = re.compile(r'(?:\w+: |msg=")offloading (\d{1,4}) repeating layers')
_NUMBERS = re.compile(r"\[?\d{1,10}(?:, \d{1,10})*\]?")
_SIZE = re.compile(rf"({DECIMAL}) ([MG]iB)")
_COUNT = re.compile(rf"({DECIMAL}) ([MBT])\b")
_QUANT = re.compile(r"(?:all |mostly )?([A-Z]\w{1,15})(?: - ([SML])[a-z]+)?")
_SCALES = {"M": 1e6, "B": 1e9, "T": 1e12}
_KEYS_BY_SUMMARY = {
    "n_layer": "block_count",
    "n_ctx_train": "context_length",
    "n_embd": "embedding_length",
    "n_ff": "feed_forward_length",
    "n_ff_exp": "expert_feed_forward_length",
    "n_head": "attention.head_count",
    "n_head_kv": "attention.head_count_kv",
    "n_embd_head_k": "attention.key_length",
    "n_embd_head_v": "attention.value_length",
    "n_expert": "expert_count",
    "n_expert_used": "expert_used_count",
    "n_swa": "attention.sliding_window",
    "ssm_d_state": "ssm.state_size",
    "ssm_d_inner": "ssm.inner_size",
}
_TEXTS = {"general.architecture": "arch", "general.name": "general.name"}
_MOST_KEYS = 256
_LONGEST_NAME = 120
_MOST_EXPERT_SHARE = 0.98  # of a block
# A table's own quant can take this many times the bits of the model's mean.
_LOOKUP_SLACK = 2.0
_LEAST_SCALE = 0.9


class HeaderFacts:
    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._parameters: dict[str, Scalar | tuple[Scalar, ...]] = {}
        self._gpu_blocks: int | None = None
        self._complete = False
        """The weights have been placed, so any further dump is a draft's or a projector's."""

    def add(self, message: str) -> None:
        if found := _REPEATING.match(message):
            self._gpu_blocks = self._gpu_blocks if self._complete else int(found[1])
        elif "buffer size" in message:
            self._complete |= not re.search(r"= +0[.,]00 ", message) and "output" not in message
        elif "c^KV (" in message:  # ik_llama.cpp keeps the latent, whatever the file's age
            self._parameters.setdefault("attention.key_length_mla", 1)
        elif self._complete:
            return
        elif found := _KEY.match(message):
            if found[1] in _TEXTS:
                self._texts[_TEXTS[found[1]]] = found[3]
            elif not found[1].startswith(("general.", "tokenizer.", "quantize.", "split.")):
                self._set(found[1].partition(".")[2], found[3])
        elif found := _SUMMARY.match(message):
            if key := _KEYS_BY_SUMMARY.get(found[1]):
                if key not in self._parameters and found[2] != "0":
                    self._set(key, found[2])
            elif len(self._texts) < _MOST_KEYS:
                self._texts[found[1]] = found[2]
        elif found := _OLLAMA.match(message):
            name = found[3] or found[4] or found[1]
            self._texts |= {"arch": found[1], "file type": found[2], "general.name": name}

    def model(self, load: Load) -> Model | None:
        texts = self._texts
        if "arch" not in texts:
            return None
        name = texts.get("general.name", "n/a")[:_LONGEST_NAME]
        quant = _QUANT.match(texts.get("file type") or texts.get("model ftype", ""))
        vocabulary = texts.get("n_vocab", "")
        model = Model(
            architecture=texts["arch"][:_LONGEST_NAME],
            name=None if name == "n/a" else name,
            quant="_".join(filter(None, quant.groups())) if quant else None,
            vocabulary=int(vocabulary[:9]) if vocabulary.isdecimal() else None,
            parameters=dict(self._parameters),
        )
        size = _SIZE.match(texts.get("file size") or texts.get("model size", ""))
        count = _COUNT.match(texts.get("model params", ""))
        if not (size and count):
            return model
        tensors = _tensors(
            model, size_bytes(*size.groups()), to_float(count[1]) * _SCALES[count[2]]
        )
        return replace(model, tensors=_as_placed(tensors, load, self._gpu_blocks))

    def _set(self, key: str, text: str) -> None:
        text = text.replace("true", "1").replace("false", "0")
        if _NUMBERS.fullmatch(text) and len(self._parameters) < _MOST_KEYS:
            values = tuple(map(int, re.findall(r"\d+", text)))
            self._parameters[key] = values if text.startswith("[") else values[0]


def _number(model: Model, key: str, block: int | None = None) -> int:
    value = model.parameters.get(key, 0)
    values = value if isinstance(value, tuple) else (value,)
    own = values if block is None or len(values) == 1 else values[block : block + 1]
    return max(map(int, own), default=0)


def _tensors(model: Model, file_bytes: int, elements: float) -> list[Tensor]:
    """Every weight is taken to have the same bits, and every block the same weights."""
    blocks, width = _number(model, "block_count"), _number(model, "embedding_length")
    table = (model.vocabulary or 0) * width
    if not (0 < blocks <= MAX_BLOCKS and 0 < table < elements < 1e14):
        return []
    dense_width, experts = _number(model, "feed_forward_length"), _number(model, "expert_count")
    in_experts = 3 * width * experts * (_number(model, "expert_feed_forward_length") or dense_width)
    heads = _number(model, "attention.head_count")
    head_size = _number(model, "attention.key_length") or width // max(heads, 1)
    in_attention = 2 * width * head_size * (heads + _number(model, "attention.head_count_kv"))
    left = elements - blocks * (in_attention + 3 * width * dense_width)
    tied = elements <= 2 * table or (not experts and 0.5 * table < left < 1.5 * table)
    in_block = (elements - table * (1 if tied else 2)) / blocks
    in_experts = min(in_experts, round(_MOST_EXPERT_SHARE * in_block))
    counts: dict[str, float] = {"token_embd": table} | ({} if tied else {"output": table})
    for block in range(blocks):
        mixer = "ssm_out" if _is_recurrent(model, block) else "attn_output"
        counts[f"blk.{block}.{mixer}"] = in_block - in_experts
        if in_experts:
            counts[f"blk.{block}.ffn_up_exps"] = in_experts
    return [
        Tensor(f"{name}.weight", round(file_bytes * count / elements), elements=round(count))
        for name, count in counts.items()
    ]


def _is_recurrent(model: Model, block: int) -> bool:
    if not (_number(model, "ssm.state_size") or _number(model, "shortconv.l_cache")):
        return False
    if not _number(model, "attention.head_count_kv", block):
        return True
    by_block = isinstance(model.parameters.get("attention.head_count_kv"), tuple)
    return not by_block and (block + 1) % (_number(model, "full_attention_interval") or 4) != 0


def _as_placed(tensors: list[Tensor], load: Load, gpu_blocks: int | None) -> tuple[Tensor, ...]:
    """Scales the GPU's layers to its logged buffers, so that an estimate's error is no spill."""
    weights = [buffer for buffer in load.buffers if buffer.kind == "weights"]
    in_vram = sum(buffer.size_bytes for buffer in weights if buffer.on_gpu)
    layers, total = load.offloaded_layers, load.total_layers
    if not (tensors and in_vram and layers and total):
        return tuple(tensors)
    gpu_blocks = min(layers, total - 1) if gpu_blocks is None else gpu_blocks
    names = tuple(f"blk.{block}." for block in range(total - 1 - gpu_blocks, total - 1))
    placed = [tensor for tensor in tensors if tensor.name.startswith(names)]
    lookup = tensors[0]
    if layers > gpu_blocks:
        placed.append(next((t for t in tensors if t.name == "output.weight"), lookup))
    scale = in_vram / max(sum(tensor.size_bytes for tensor in placed), 1)
    if any("_exps" in tensor.name for tensor in tensors):
        in_ram = sum(buffer.size_bytes for buffer in weights) - in_vram
        whole = in_ram <= _LOOKUP_SLACK * lookup.size_bytes
        if not whole and scale < (1 if layers == total else _LEAST_SCALE):
            return tuple(tensors)  # experts are on the CPU
    return tuple(
        replace(tensor, size_bytes=int(tensor.size_bytes * scale)) if tensor in placed else tensor
        for tensor in tensors
    )
