"""One run of a server against the run before it."""

from msgspec import Struct

Changes = dict[str, tuple[str | None, str | None]]
"""Each setting's value before and after. None is a flag that was not given."""


class Measure(Struct, frozen=True):
    before: float | None
    after: float | None


class Comparison(Struct, frozen=True):
    """This run of a server against the one that it replaced."""

    changed_flags: Changes
    prefill_tokens_per_s: Measure
    decode_tokens_per_s: Measure
    first_token_s: Measure
    gpu_layers: Measure
    cpu_weight_bytes: Measure
    like_depth: bool = False
    """Whether the decode speeds were taken at a like context depth."""
    predicted_decode_tokens_per_s: float | None = None
    """Where the restart followed a fix: what that fix promised."""
