"""What is advised to a server of which nothing is known. Every other dialect starts from this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from spilltop.diagnosis.advice.fix import Fix
from spilltop.diagnosis.advice.llama_flags import Flags
from spilltop.probes.readings.sample import Launch


@dataclass(frozen=True)
class Spelling:
    """Settings as one kind of server takes them."""

    env: Mapping[str, str | None] = field(default_factory=dict)
    options: tuple[str, ...] = ()
    """The words of its command line, or of whatever else sets it up."""


@dataclass(frozen=True)
class Dialect:
    launch: Launch
    version: str | None = None
    slots: int = 1

    product: ClassVar[str] = "the server"
    names: ClassVar[Mapping[str, str]] = {}
    """Its own name for each of llama-server's flags that it has a counterpart of."""

    def has(self, flag: str) -> bool:
        return flag in self.names

    def name(self, flag: str) -> str:
        return self.names.get(flag) or flag.lstrip("-").replace("-", " ")

    def adapt(self, fix: Fix) -> Fix | None:
        """The fix as far as this server needs it. None if it cannot be carried out here."""
        # To set a switch is to remove its opposite.
        remove = tuple(name for name in fix.remove if name.replace("--no-", "--") not in fix.flags)
        needs_ggml = any(name.startswith("GGML_") for name in fix.env)
        if remove or (needs_ggml and not self.launch.traits.runs_gguf):
            return None
        return replace(fix, remove=()) if all(map(self.has, fix.flags)) else None

    def spell(self, flags: Flags) -> Spelling:
        pairs = ((self.name(flag), value) for flag, value in flags.items())
        return Spelling(options=tuple(word for pair in pairs for word in pair if word))

    def where_to_set(self, spellings: Sequence[Spelling]) -> list[str]:
        """Nothing, if it is where the user starts the server."""
        return []

    # The remedies that have no counterpart among llama-server's flags.

    def rebuild(self, cmake_option: str) -> Fix:
        return Fix(f"use a build that was made with {cmake_option}")

    def gpu_build(self, cmake_option: str) -> Fix:
        return Fix("install a build that supports this GPU")

    def find_gpu(self) -> tuple[Fix, ...]:
        return (Fix("see what the server's log says of the GPU, then restart it"),)

    def keep_on_one_gpu(self, fix: Fix) -> Fix:
        return fix

    def same_context(self) -> Fix:
        return Fix("use one context")

    def same_unseen_options(self) -> Fix:
        return Fix("make every client send the same options")

    def keep_loaded(self) -> Fix:
        return Fix("unload it later")

    def load_together(self, models: int) -> tuple[Fix, ...]:
        return (Fix("use one model, or raise the limit on loaded models if both fit"),)

    def more_cache_room(self) -> Fix:
        return Fix("give the KV cache more VRAM, or shorten the context")

    def more_at_once(self) -> Fix:
        return Fix("let it serve more requests at once")


DIALECT = Dialect
