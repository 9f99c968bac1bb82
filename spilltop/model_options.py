"""What `fit` and `tune` share: a model, the VRAM to plan for, and llama.cpp's own flags."""

import argparse
import re
from functools import partial
from pathlib import Path

from spilltop.diagnosis.memory.settings import CACHE_TYPE_BYTES
from spilltop.diagnosis.memory.shape import Shape, shape_of
from spilltop.errors import UsageError
from spilltop.probes.gguf import GgufError, read_model

_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(?:([MGT])(?:i?B)?)?", re.IGNORECASE)
_UNIT_BYTES = {"M": 1 << 20, "G": 1 << 30, "T": 1 << 40}

_COUNT = ("N", r"[0-9]{1,9}", "a whole number")
_POSITIVE = ("N", r"[1-9][0-9]{0,8}", "a whole number above 0")
_CACHE_TYPE = ("TYPE", "|".join(CACHE_TYPE_BYTES), f"one of {', '.join(CACHE_TYPE_BYTES)}")
_VALUED_FLAGS = {
    ("--ctx-size", "-c"): (_COUNT, "context over all slots (default: the trained one)"),
    ("--parallel", "-np"): (("N", r"-1|[1-9][0-9]{0,3}", "a number of slots"), "slots"),
    ("--n-gpu-layers", "-ngl", "--gpu-layers"): (
        ("N", r"-[12]|[0-9]{1,9}|all|auto", "a number, all or auto"),
        "layers on the GPU (default: all)",
    ),
    ("--n-cpu-moe", "-ncmoe"): (_COUNT, "layers whose experts stay on the CPU"),
    ("--tensor-split", "-ts"): (
        ("N,N", r"[0-9.]{1,9}([,/][0-9.]{1,9})*", "a list of shares"),
        "each GPU's share of the layers",
    ),
    ("--batch-size", "-b"): (_POSITIVE, "batch"),
    ("--ubatch-size", "-ub"): (_POSITIVE, "micro-batch"),
    ("--cache-type-k", "-ctk"): (_CACHE_TYPE, "type of the K cache"),
    ("--cache-type-v", "-ctv"): (_CACHE_TYPE, "type of the V cache"),
}
_SWITCHES = {
    ("--cpu-moe", "-cmoe"): "keep all experts on the CPU",
    ("--kv-unified", "-kvu"): "let the slots share one pool of context",
    ("--no-kv-offload", "-nkvo"): "keep the KV cache in RAM",
    ("--swa-full",): "give sliding-window layers a full-size cache",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", type=Path, help="a GGUF file, or any of its shards"
    )
    parser.add_argument(
        "--vram",
        type=_sizes,
        metavar="SIZE",
        help="plan for this much: 24GiB, 24GiB,12GiB for two GPUs, 0 for none "
        "(default: what is free now)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    group = parser.add_argument_group("llama.cpp's own flags")
    for names, ((metavar, pattern, expected), summary) in _VALUED_FLAGS.items():
        check = partial(_matching, pattern, expected)
        group.add_argument(*names, dest=names[0], metavar=metavar, type=check, help=summary)
    group.add_argument(
        "--flash-attn",
        "-fa",
        dest="--flash-attn",
        nargs="?",
        const="on",
        choices=("on", "off", "auto"),
    )
    for names, summary in _SWITCHES.items():
        group.add_argument(*names, dest=names[0], action="store_const", const="", help=summary)


def flags_of(args: argparse.Namespace) -> dict[str, str]:
    """llama.cpp's own flags among the arguments, by their long names."""
    return {k: v for k, v in vars(args).items() if k.startswith("--") and v is not None}


def _matching(pattern: str, expected: str, text: str) -> str:
    if not re.fullmatch(pattern, text):
        raise argparse.ArgumentTypeError(f"'{text}' is not {expected}")
    return text


def _sizes(text: str) -> list[int]:
    """Cards are sold in GB that are really GiB, so the two mean the same here."""
    sizes = []
    for part in text.split(","):
        match = _SIZE.fullmatch(part.strip())
        if not match or (float(match[1]) and not match[2]):
            raise argparse.ArgumentTypeError(f"'{part}' is not a size such as 24GiB or 8192MiB")
        sizes.append(int(float(match[1]) * _UNIT_BYTES[(match[2] or "G").upper()]))
    return [size_bytes for size_bytes in sizes if size_bytes]


def read_shape(path: Path) -> Shape:
    try:
        shape = shape_of(read_model(path))
    except GgufError as error:
        raise UsageError(str(error)) from error
    if shape is None:
        raise UsageError(f"{path} has no layers: it may be a projector or an adapter, not a model")
    return shape
