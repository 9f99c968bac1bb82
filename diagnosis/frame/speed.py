"""How fast a server decodes, beside how fast it should."""

from typing import Literal

from msgspec import Struct

TokenPart = Literal[
    "gpu_weights",
    "cpu_weights",
    "attention",
    "layers",
    "transfers",
    "sampling",
    "drafting",
    "paging",
    "waiting",
    "unexplained",
]
"""`layers` is the fixed cost of each one, and `transfers` that of passing between devices.

The last three are never expected. They account for a token that takes longer than it should.
"""


class Speed(Struct, frozen=True):
    """Of decode, over all busy slots together. It outlasts the request."""

    measured_tokens_per_s: float | None = None
    expected_tokens_per_s: float | None = None
    """For this placement, depth and hardware."""
    expected_low_tokens_per_s: float | None = None
    expected_high_tokens_per_s: float | None = None
    """Four in five healthy machines lie between the low and the high."""
    best_tokens_per_s: float | None = None
    """What other settings could reach."""
    depth_tokens: int | None = None
    budget_s: dict[TokenPart, float] = {}
    """Seconds a token, by part."""
