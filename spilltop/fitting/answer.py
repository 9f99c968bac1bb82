"""`fit`'s answer, as text and as JSON."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from spilltop.diagnosis.advice.fix import Fix
from spilltop.diagnosis.advice.llama_flags import arguments
from spilltop.diagnosis.frame.memory import Usage
from spilltop.diagnosis.memory.budget import budget_of
from spilltop.diagnosis.memory.devices import DRIVER_BYTES
from spilltop.diagnosis.memory.drafting import drafting_bytes
from spilltop.diagnosis.memory.forecast import Forecast, Layout
from spilltop.diagnosis.memory.room import Room
from spilltop.diagnosis.memory.search import flags_dropped, flags_for
from spilltop.diagnosis.speed.setup import Missing
from spilltop.diagnosis.text import MIB, counted, plain, size
from spilltop.fitting.question import Question
from spilltop.fitting.speed import Expected


@dataclass(frozen=True)
class Answer:
    question: Question
    forecast: Forecast
    room: Room
    ram_bytes: int | None
    target: str
    speeds: tuple[Expected, ...] | Missing
    """Of what the command loads."""

    @property
    def command(self) -> str | None:
        question, advised = self.question, self.forecast.advised
        if advised is None:
            return None
        shape, change = question.shape, (question.settings, advised.settings)
        flags = Fix("", flags_for(shape, *change), flags_dropped(*change)).applied_to(
            question.flags
        )
        flags.pop("--kv-offload", None)  # the default, which older builds have no flag for
        return shlex.join((*question.program, "-m", shape.model.files[0], *arguments(flags)))

    def as_json(self) -> dict[str, object]:
        shape, asked = self.question.shape, self.forecast.asked
        vram, ram = asked.vram, asked.ram
        return {
            "model": shape.model.name,
            "architecture": shape.model.architecture,
            "known_architecture": shape.known,
            "context_tokens": asked.settings.context_tokens,
            "gpu_layers": len(asked.split.on_gpu),
            "total_layers": len(shape.layers),
            "weight_bytes": shape.weight_bytes,
            "kv_bytes": vram.kv_bytes + ram.kv_bytes,
            "compute_bytes": (vram if asked.split.on_gpu else ram).compute_bytes,
            "vram": msgspec.to_builtins(vram),
            "ram": msgspec.to_builtins(ram),
            "gpus": msgspec.to_builtins(asked.gpus),
            "drafting_bytes": self._drafting_bytes,
            "vram_room_bytes": sum(self.room.usable_bytes),
            "ram_room_bytes": self.ram_bytes,
            "fits": self.forecast.fits,
            "largest_context_tokens": self.forecast.largest_context_tokens,
            "command": self.command,
            "speeds": None
            if isinstance(self.speeds, Missing)
            else msgspec.to_builtins(self.speeds),
            "ignored_flags": self.question.ignored,
        }

    def lines(self) -> Iterator[str]:
        shape, result = self.question.shape, self.forecast
        model, largest = shape.model, result.largest_context_tokens
        name = " ".join(filter(None, (model.name or Path(model.files[0]).name, model.quant)))
        yield (
            f"{plain(name)}: {size(shape.weight_bytes)}, {counted(len(shape.layers), 'layer')}, "
            f"context {result.asked.settings.context_tokens:,}, "
            f"on {self.target or 'the CPU (no GPU)'}"
        )
        yield from ("", *self._table(result.asked), "")
        yield "It fits." if result.fits else "It does not fit."
        yield from self._shortages(result.asked)
        if largest:
            yield f"Largest context that fits: {largest:,}"
        else:
            yield "No context is short enough for this placement."
        yield from self._notes()
        if result.advised is None or self.command is None:
            yield "No placement fits this machine: take a smaller model or quant."
            return
        if not result.fits:
            yield from ("", f"This fits, with {_described(result.advised)}:", "")
            yield from self._table(result.advised)
        yield from ("", *self._speed(), "", plain(self.command))

    def _speed(self) -> Iterator[str]:
        if isinstance(self.speeds, Missing):
            yield f"No speed can be expected without knowing {plain(self.speeds.what)}."
            return
        for each in self.speeds:
            where = f"{each.depth_tokens:,} tokens deep" if each.depth_tokens else "at first"
            low, high = map(
                _rate, (each.expected_low_tokens_per_s, each.expected_high_tokens_per_s)
            )
            middle = _rate(each.expected_tokens_per_s)
            yield f"Expect about {middle} tok/s ({low} to {high}) {where}."

    @property
    def _drafting_bytes(self) -> int | None:
        asked = self.forecast.asked
        return drafting_bytes(asked.split, asked.settings, len(asked.gpus))

    def _places(self, layout: Layout) -> list[tuple[str, Usage, int | None]]:
        """A row for each GPU, as a model can fit their sum and still not fit them."""
        names = ["VRAM"] if len(layout.gpus) == 1 else [f"GPU{n}" for n in range(len(layout.gpus))]
        gpus = zip(names, layout.gpus, self.room.usable_bytes, strict=True)
        return [*gpus, ("RAM", layout.ram, self.ram_bytes)]

    def _table(self, layout: Layout) -> Iterator[str]:
        yield _row("", "weights", "KV cache", "compute", "total", "room")
        for name, usage, room in self._places(layout):
            sizes = (usage.weight_bytes, usage.kv_bytes, usage.compute_bytes, usage.total_bytes)
            yield _row(name, *map(size, sizes), "?" if room is None else size(room))

    def _shortages(self, layout: Layout) -> Iterator[str]:
        for name, usage, room in self._places(layout):
            if room is not None and usage.total_bytes > room:
                yield f"{name} is short by {size(max(usage.total_bytes - room, MIB))}."

    def _notes(self) -> Iterator[str]:
        question, shape = self.question, self.question.shape
        if drafting := self._drafting_bytes:
            yield f"Drafting takes {size(drafting)} of the VRAM."
        if self.room.gpu_bytes:
            driver, margin = size(DRIVER_BYTES), size(self.room.margin_bytes)
            kept = f"{driver} for the driver and a margin of {margin}"
            yield f"Compute is an estimate. Each GPU's room leaves {kept}."
            if (more := self._older_builds_take()) > self.room.margin_bytes:
                yield f"Older builds, which keep every token's logits, take {size(more)} more VRAM."
        if question.projector_bytes:
            yield f"The room also leaves {size(question.projector_bytes)} for the projector."
        if not shape.known:
            architecture = plain(shape.model.architecture)
            yield f"The KV cache is an estimate: {architecture} is a new architecture."
        if question.ignored:
            yield f"Ignored, and left out of the command: {' '.join(question.ignored)}"

    def _older_builds_take(self) -> int:
        layout = self.forecast.advised or self.forecast.asked
        older = budget_of(layout.split, replace(layout.settings, all_logits=True), len(layout.gpus))
        return older.vram.total_bytes - layout.vram.total_bytes


def _described(layout: Layout) -> str:
    split, context = layout.split, f"context {layout.settings.context_tokens:,}"
    if not layout.gpus or not split.cpu_weight_bytes:
        return context
    return f"{context} and {size(split.cpu_weight_bytes)} of the weights on the CPU"


def _rate(tokens_per_s: float) -> str:
    return f"{tokens_per_s:.0f}" if tokens_per_s >= 10 else f"{tokens_per_s:.2g}"


def _row(label: str, *cells: str) -> str:
    return f"{label:4}" + "".join(f"{cell:>11}" for cell in cells)
