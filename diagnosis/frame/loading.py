"""A model's load, while it goes on."""

from msgspec import Struct


class Loading(Struct, frozen=True):
    loaded_bytes: int
    total_bytes: int | None
    bytes_per_s: float
    measured_s: float
    """The time that the rate was taken over."""
    left_s: float | None = None
