"""`spilltop fit`: what a model would take, and the command line that loads it."""

import argparse
import json
import re
import shlex
from functools import partial
from pathlib import Path

import msgspec
import psutil

from spilltop.diagnosis.dialect import arguments
from spilltop.diagnosis.frame import Usage
from spilltop.diagnosis.memory.devices import DRIVER_BYTES
from spilltop.diagnosis.memory.forecast import Forecast, forecast
from spilltop.diagnosis.memory.plan import room_on, usable_gpus
from spilltop.diagnosis.memory.room import Room, room_before_loading
from spilltop.diagnosis.memory.search import flags_for
from spilltop.diagnosis.memory.settings import CACHE_TYPE_BYTES, settings_from
from spilltop.diagnosis.memory.shape import Shape, shape_of
from spilltop.diagnosis.text import counted, plain, size
from spilltop.errors import UsageError
from spilltop.probes.gguf import GgufError, read_model
from spilltop.probes.gpu import survey_once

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


def run(options: argparse.Namespace) -> int:
    flags = {k: v for k, v in vars(options).items() if k.startswith("--") and v is not None}
    shape, asked = _read_shape(options.model), settings_from(flags)
    if not asked.flash_attention and CACHE_TYPE_BYTES[asked.cache_type_v] < 2:
        raise UsageError("llama.cpp needs flash attention for a quantised V cache: drop -fa off")
    if options.vram is None:
        gpus = survey_once().gpus
        room, target = room_on(gpus), ", ".join(plain(g.card.name) for g in usable_gpus(gpus))
    else:
        room, target = room_before_loading(options.vram), " + ".join(map(size, options.vram))
    # --vram may describe another machine, whose RAM is not known.
    ram_bytes = None if options.vram else psutil.virtual_memory().available
    result = forecast(shape, asked, room, ram_bytes)
    command = _command(result, flags)
    if options.json:
        print(json.dumps(_as_json(result, room, ram_bytes, command)))
    else:
        print("\n".join(_as_text(result, room, ram_bytes, command, target)))
    return 0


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


def _read_shape(path: Path) -> Shape:
    try:
        shape = shape_of(read_model(path))
    except GgufError as error:
        raise UsageError(str(error)) from error
    if shape is None:
        raise UsageError(f"{path} has no layers: it may be a projector or an adapter, not a model")
    return shape


def _command(result: Forecast, flags: dict[str, str]) -> str | None:
    if result.advised is None:
        return None
    shape = result.split.shape
    changes = flags_for(shape, settings_from(flags), result.advised)
    merged = flags | {name: str(value) for name, value in changes.items()}
    if "--n-cpu-moe" in changes:
        merged.pop("--cpu-moe", None)
    if "--kv-offload" in changes:
        del merged["--kv-offload"], merged["--no-kv-offload"]
    return shlex.join(("llama-server", "-m", shape.model.files[0], *arguments(merged)))


def _as_json(
    result: Forecast, room: Room, ram_bytes: int | None, command: str | None
) -> dict[str, object]:
    shape, (vram, ram) = result.split.shape, result.budget
    return {
        "model": shape.model.name,
        "architecture": shape.model.architecture,
        "known_architecture": shape.known,
        "context_tokens": result.settings.context_tokens,
        "gpu_layers": len(result.split.on_gpu),
        "total_layers": len(shape.layers),
        "weight_bytes": shape.weight_bytes,
        "kv_bytes": result.budget.kv_bytes,
        "compute_bytes": (vram if result.split.on_gpu else ram).compute_bytes,
        "vram": msgspec.to_builtins(vram),
        "ram": msgspec.to_builtins(ram),
        "vram_room_bytes": sum(room.usable_bytes),
        "ram_room_bytes": ram_bytes,
        "fits": result.fits,
        "largest_context_tokens": result.largest_context_tokens,
        "command": command,
    }


def _as_text(
    result: Forecast, room: Room, ram_bytes: int | None, command: str | None, target: str
) -> list[str]:
    shape, settings, (vram, ram) = result.split.shape, result.settings, result.budget
    model, largest = shape.model, result.largest_context_tokens
    name = " ".join(filter(None, (model.name or Path(model.files[0]).name, model.quant)))
    lines = [
        f"{plain(name)}: {size(shape.weight_bytes)}, {counted(len(shape.layers), 'layer')}, "
        f"context {settings.context_tokens:,}, on {target or 'the CPU (no GPU)'}",
        "",
        _row("", "weights", "KV cache", "compute", "total", "room"),
        *([_usage_row("VRAM", vram, sum(room.usable_bytes))] if room.gpu_bytes else []),
        _usage_row("RAM", ram, ram_bytes),
        "",
        "It fits." if result.fits else "It does not fit.",
        f"Largest context that fits: {largest:,}" if largest else "No context is short enough.",
    ]
    if room.gpu_bytes:
        held_back = f"{size(DRIVER_BYTES)} for the driver and a margin of {size(room.margin_bytes)}"
        lines.append(f"Compute is an estimate. Each GPU's room leaves {held_back}.")
    if not shape.known:
        lines.append(
            f"The KV cache is an estimate: {plain(model.architecture)} is a new architecture."
        )
    if command is None:
        return [*lines, "No placement fits this machine: take a smaller model or quant."]
    return [*lines, "", plain(command)]


def _usage_row(where: str, usage: Usage, room_bytes: int | None) -> str:
    sizes = (usage.weight_bytes, usage.kv_bytes, usage.compute_bytes, usage.total_bytes)
    return _row(where, *map(size, sizes), "?" if room_bytes is None else size(room_bytes))


def _row(label: str, *cells: str) -> str:
    return f"{label:4}" + "".join(f"{cell:>11}" for cell in cells)
