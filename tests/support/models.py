"""Writes GGUF files of random weights, which real servers load and run."""

import itertools
import math
import os
import string
from functools import cached_property

import gguf
import numpy as np

from tests.support import blueprints

FIRST_ORDINARY_TOKEN = 259
_POOL_BLOCKS = 16381  # A prime, so that no two rows of a tensor start alike.
_CHAT_TEMPLATE = "{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}\n{% endfor %}reply:"


class Models:
    """Each attribute is the path of a model, written when it is first asked for."""

    def __init__(self, folder):
        self.folder = folder

    @cached_property
    def tiny(self):
        return write_model(self.folder / "tiny.gguf", blueprints.TINY)

    @cached_property
    def dense(self):
        return write_model(self.folder / "dense.gguf", blueprints.DENSE)

    @cached_property
    def moe(self):
        return write_model(self.folder / "moe.gguf", blueprints.MOE)

    @cached_property
    def sliding(self):
        return write_model(self.folder / "sliding.gguf", blueprints.SLIDING)

    @cached_property
    def latent(self):
        return write_model(self.folder / "latent.gguf", blueprints.LATENT)

    @cached_property
    def hybrid(self):
        return write_model(self.folder / "hybrid.gguf", blueprints.HYBRID)

    @cached_property
    def sharded(self):
        """The first of the three shards of `sliding`."""
        return write_model(self.folder / "sharded.gguf", blueprints.SLIDING, shards=3)

    @cached_property
    def alphabetical(self):
        """`sliding`, with blk.10 before blk.2, as a converter writes it."""
        return write_model(self.folder / "alphabetical.gguf", blueprints.SLIDING, by_name=True)


def write_model(path, blueprint, shards=1, by_name=False):
    tensors = sorted(blueprint.tensors()) if by_name else blueprint.tensors()
    per_shard = math.ceil(len(tensors) / shards) if shards > 1 else 0
    writer = start_writer(path, blueprint, per_shard)
    random = np.random.default_rng(0)
    pool = random.integers(0, 256, (_POOL_BLOCKS, 34), dtype=np.uint8)
    for name, shape, kind in tensors:
        if kind == "F32":
            writer.add_tensor(name, random_floats(random, name, shape))
        else:
            data = _quantised(np.roll(pool, random.integers(_POOL_BLOCKS), axis=0), name, shape)
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    first_shard = writer.format_shard_names(path)[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first_shard


def write_hollow(path, blueprint):
    """A sparse file with a real header and no weights: enough for llama.cpp to plan a load."""
    writer = start_writer(path, blueprint)
    sizes = [tensor.size_bytes for tensor in blueprint.reading().tensors]
    for (name, shape, kind), size in zip(blueprint.tensors(), sizes, strict=True):
        writer.add_tensor_info(name, shape, np.float32, size, gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    padding = writer.data_alignment * (len(sizes) + 1)
    os.truncate(path, path.stat().st_size + sum(sizes) + padding)
    return path


def start_writer(path, blueprint, tensors_per_shard=0):
    writer = gguf.GGUFWriter(path, blueprint.architecture, split_max_tensors=tensors_per_shard)
    writer.add_name(blueprint.name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{blueprint.quant}"])
    for key, value in blueprint.parameters().items():
        add = {int: writer.add_uint32, float: writer.add_float32, tuple: writer.add_array}
        add[type(value)](f"{blueprint.architecture}.{key}", value)
    _add_vocabulary(writer, blueprint.vocabulary)
    return writer


def random_floats(random, name, shape):
    if "norm" in name:
        return np.ones(shape, np.float32)
    if name.endswith("ssm_a"):
        return -np.ones(shape, np.float32)
    return random.normal(0, 0.05, shape).astype(np.float32)


def _quantised(pool, name, shape):
    is_vocabulary = name in ("token_embd.weight", "output.weight")
    spread = (2 if is_vocabulary else 1) / math.sqrt(shape[-1])
    pool[:, :2] = np.array([spread / 74], np.float16).view(np.uint8)  # 74: a random byte's spread
    data = np.resize(pool, (*shape[:-1], shape[-1] // 32 * 34))
    if is_vocabulary:
        data[:FIRST_ORDINARY_TOKEN] = 0  # A byte token could make the output invalid UTF-8.
    return data


def _add_vocabulary(writer, size):
    kind = gguf.TokenType
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [kind.UNKNOWN, kind.CONTROL, kind.CONTROL] + [kind.BYTE] * 256
    words = (
        "▁" + "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    ordinary = itertools.chain("▁", string.ascii_letters, string.digits, ".,:?!", words)
    tokens += itertools.islice(ordinary, size - len(tokens))
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * size)
    writer.add_token_types([int(k) for k in kinds + [kind.NORMAL] * (size - len(kinds))])
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(_CHAT_TEMPLATE)
