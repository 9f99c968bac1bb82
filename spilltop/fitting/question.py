"""Reads `fit`'s arguments: its own options, llama-server's flags, or a whole server command."""

import argparse
import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from spilltop import model_options
from spilltop.diagnosis.memory.settings import CACHE_TYPE_BYTES, Settings, served, settings_from
from spilltop.diagnosis.memory.shape import Shape
from spilltop.errors import UsageError
from spilltop.fitting.pasted import read_command
from spilltop.model_options import CACHE_TYPE, COUNT, LAYERS
from spilltop.tuning.bench import server_program

USAGE = """%(prog)s MODEL [options]
       %(prog)s [options] llama-server -m MODEL ...  (or llama serve, in quotes or not)"""

_FILE = ("FILE", r"(?s).+", "a file")
_VALUED_FLAGS: model_options.ValuedFlags = {
    ("--n-cpu-ffn", "-ncffn"): (COUNT, "layers whose dense feed-forward stays on the CPU"),
    ("--override-tensor", "-ot"): (
        ("REGEX=CPU", r".+=.+", "a pattern and a device"),
        "tensors that stay on the CPU",
    ),
    ("--moe-cache-mib",): (COUNT, "VRAM for a cache of the CPU's experts"),
    ("--kv-unified-per-slot",): (COUNT, "context for each slot, in place of -c"),
    ("--split-mode", "-sm"): (
        ("MODE", r"none|layer|row|tensor", "one of none, layer, row, tensor"),
        "how several GPUs share the model",
    ),
    ("--mmproj", "-mm"): (_FILE, "a projector, which goes to the first GPU"),
    ("--spec-type",): (("TYPE", r"[a-z0-9,-]+", "a type such as draft-mtp"), "how to draft"),
    ("--model-draft", "-md", "--spec-draft-model"): (_FILE, "a draft model"),
    ("--spec-draft-n-max", "--draft-max", "--draft"): (COUNT, "tokens to draft (default: 3)"),
    ("--n-gpu-layers-draft", "-ngld", "--gpu-layers-draft", "--spec-draft-ngl"): (
        LAYERS,
        "the draft's layers on the GPU",
    ),
    ("--cache-type-k-draft", "-ctkd", "--spec-draft-type-k"): (CACHE_TYPE, "the draft's K cache"),
    ("--cache-type-v-draft", "-ctvd", "--spec-draft-type-v"): (CACHE_TYPE, "the draft's V cache"),
}
_SWITCHES: model_options.Switches = {
    ("--embeddings", "--embedding"): "serve embeddings",
    ("--reranking", "--rerank"): "serve reranking",
    ("--no-op-offload",): "prefill the CPU's weights on the CPU",
    ("--no-mmproj-offload",): "keep the projector in RAM",
}


@dataclass(frozen=True)
class Question:
    shape: Shape
    settings: Settings
    flags: dict[str, str]
    program: tuple[str, ...]
    ignored: tuple[str, ...]
    projector_bytes: int
    vram: list[int] | None
    as_json: bool


def read_question(parser: argparse.ArgumentParser, words: Sequence[str]) -> Question:
    parser.add_argument(
        "model", metavar="MODEL", nargs="?", type=Path, help=model_options.MODEL_HELP
    )
    parser.add_argument("--model", "-m", dest="named", metavar="MODEL", type=Path, help="the same")
    known = model_options.add_options(parser, _VALUED_FLAGS, _SWITCHES)
    command = read_command(
        words, known | {"--model": True, "-m": True, "--help": False, "-h": False}
    )
    if command.unknown:
        parser.error(f"unknown argument '{command.unknown[0]}'")
    args, strays = parser.parse_known_args(command.words)
    if strays or (args.model and args.named):  # They are not repeated, as one may be a key.
        parser.error("give one model, or a command that starts llama-server or llama serve")
    if not (path := args.named or args.model):
        parser.error("name the model's GGUF file, as MODEL or with -m: fit downloads nothing")
    flags = model_options.flags_of(args)
    shape = model_options.read_shape(_expanded(path))
    for name in flags.keys() & {"--model-draft", "--mmproj"}:
        flags[name] = str(_expanded(flags[name]))
    if "--model-draft" in flags:
        shape = replace(shape, draft=model_options.read_shape(Path(flags["--model-draft"])))
        if not (shape.draft and shape.draft.mtp_layers):  # Without it, the draft lies unused.
            flags.setdefault("--spec-type", "draft-simple")
    settings = served(settings_from(flags), flags)
    _check(shape, settings)
    return Question(
        shape=shape,
        settings=settings,
        flags=flags,
        program=command.program or tuple(server_program()),
        ignored=tuple(dict.fromkeys(command.ignored)),
        projector_bytes=_file_bytes(flags["--mmproj"]) if "--mmproj" in flags else 0,
        vram=args.vram,
        as_json=args.json,
    )


def _check(shape: Shape, settings: Settings) -> None:
    if not settings.flash_attention and CACHE_TYPE_BYTES[settings.cache_type_v] < 2:
        raise UsageError("llama.cpp needs flash attention for a quantised V cache: drop -fa off")
    if settings.drafting and not settings.drafting.has_model and not shape.mtp_layers:
        raise UsageError("this model has no MTP blocks: drop --spec-type draft-mtp, or add -md")


def _expanded(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for an unknown ~name)


def _file_bytes(path: str) -> int:
    try:
        status = Path(path).stat()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if not stat.S_ISREG(status.st_mode):
        raise UsageError(f"{path} is not a file")
    return status.st_size
