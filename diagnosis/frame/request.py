"""One request to a server."""

from msgspec import Struct


class Request(Struct, frozen=True):
    task: int
    start_time: float
    slot: int | None = None
    finished: bool = False
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    prefilled_tokens: int | None = None
    """The part of the prompt that had to be computed."""
    decoded_tokens: int | None = None
    context_used_tokens: int | None = None
    queued_s: float | None = None
    """How long it waited for a slot, at least."""
    first_token_s: float | None = None
    prefill_tokens_per_s: float | None = None
    decode_tokens_per_s: float | None = None
    exact: bool = False
    """Whether the timings are the server's own, rather than the poll's."""
