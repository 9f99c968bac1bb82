"""Writes a full-size model of random weights, a tensor at a time and as fast as the disk."""

import math
import os
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from tests.support.blueprints import BLOCKS, Blueprint
from tests.support.models import FIRST_ORDINARY_TOKEN, random_floats, start_writer

POOL_BLOCKS = 16381  # A prime, so that rows do not start alike.
# The token must outweigh what the layers add to it, or all tokens would go to the same experts.
EMBEDDING_SPREAD = 4.0
LOGIT_SPREAD = 2.0


def write_model(path: Path, model: Blueprint) -> None:
    writer, random = start_writer(path, model), np.random.default_rng(0)
    tensors = model.tensors()
    for (name, shape, kind), tensor in zip(tensors, model.reading().tensors, strict=True):
        raw_kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor_info(name, shape, np.float32, tensor.size_bytes, raw_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, shape, kind in tensors:
        is_plain = kind == "F32"
        writer.write_tensor_data(
            random_floats(random, name, shape) if is_plain else _matrix(random, name, shape, kind)
        )
    writer.close()
    with path.open("rb") as file:
        os.fsync(file.fileno())  # Otherwise the disk would be busy through the first scene.


def _matrix(
    random: np.random.Generator, name: str, shape: tuple[int, ...], kind: str
) -> NDArray[np.uint8]:
    spread = (LOGIT_SPREAD if name == "output.weight" else 1) / math.sqrt(shape[-1])
    pool = random_blocks(random, kind, EMBEDDING_SPREAD if name == "token_embd.weight" else spread)
    elements, block_bytes = BLOCKS[kind]
    rows = np.resize(pool, (math.prod(shape[:-1]), shape[-1] // elements * block_bytes))
    if name == "output.weight":
        rows[:FIRST_ORDINARY_TOKEN] = 0  # A byte token could make the answer invalid UTF-8.
    return rows


def random_blocks(random: np.random.Generator, kind: str, spread: float) -> NDArray[np.uint8]:
    """Random quants, under scales that give the weights no bias and this standard deviation."""
    blocks = random.integers(0, 256, (POOL_BLOCKS, BLOCKS[kind][1]), dtype=np.uint8)

    def scales(bits: int, *factors: float) -> NDArray[np.uint8]:
        step = spread * math.sqrt(12) / 2**bits
        return np.array([step * factor for factor in factors], np.float16).view(np.uint8)

    match kind:
        case "Q8_0":
            blocks[:, :2] = scales(8, 1)
        case "Q4_K":
            blocks[:, :4] = scales(4, 1, 7.5)
            blocks[:, 4:16] = [0x01] * 8 + [0x11] * 4  # Every 6-bit scale and minimum is 1.
        case "Q6_K":
            blocks[:, 192:208] = [0x01, 0xFF] * 8  # 1 and -1
            blocks[:, 208:] = scales(6, 1)
        case _:
            raise ValueError(f"no way to write {kind}")
    return blocks
