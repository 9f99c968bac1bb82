"""`spilltop fit`: what a model would take, and the command line that loads it."""

import argparse
import json
import shlex
from pathlib import Path

import msgspec
import psutil

from spilltop import model_options
from spilltop.diagnosis.advice.llama_flags import arguments
from spilltop.diagnosis.advice.memory import change
from spilltop.diagnosis.frame.memory import Usage
from spilltop.diagnosis.memory.devices import DRIVER_BYTES
from spilltop.diagnosis.memory.forecast import Forecast, forecast
from spilltop.diagnosis.memory.plan import room_on, usable_gpus
from spilltop.diagnosis.memory.room import Room, room_before_loading
from spilltop.diagnosis.memory.settings import CACHE_TYPE_BYTES, settings_from
from spilltop.diagnosis.text import counted, plain, size
from spilltop.errors import UsageError
from spilltop.probes.gpu import survey_once


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    flags = model_options.flags_of(args)
    shape, asked = model_options.read_shape(args.model), settings_from(flags)
    if not asked.flash_attention and CACHE_TYPE_BYTES[asked.cache_type_v] < 2:
        raise UsageError("llama.cpp needs flash attention for a quantised V cache: drop -fa off")
    if args.vram is None:
        gpus = survey_once().gpus
        room, target = room_on(gpus), ", ".join(plain(g.card.name) for g in usable_gpus(gpus))
    else:
        room, target = room_before_loading(args.vram), " + ".join(map(size, args.vram))
    # --vram may describe another machine, whose RAM is not known.
    ram_bytes = None if args.vram else psutil.virtual_memory().available
    result = forecast(shape, asked, room, ram_bytes)
    command = _command(result, flags)
    if args.json:
        print(json.dumps(_as_json(result, room, ram_bytes, command)))
    else:
        print("\n".join(_as_text(result, room, ram_bytes, command, target)))
    return 0


def _command(result: Forecast, flags: dict[str, str]) -> str | None:
    if result.advised is None:
        return None
    shape = result.split.shape
    merged = change("", shape, settings_from(flags), result.advised).applied_to(flags)
    merged.pop("--kv-offload", None)  # the default, which older builds have no flag for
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
