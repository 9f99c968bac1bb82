"""Facts parsed from a server's log. No line of it is ever kept."""

from typing import Literal

from msgspec import Struct

Notice = Literal[
    "no-gpu-support", "no-gpu-found", "gpu-init-failed", "driver-too-old", "no-kernel-image"
]
"""`no-gpu-found` is all that current builds and Ollama say, whether build or driver is at fault."""
BufferKind = Literal["weights", "kv", "compute"]


class Buffer(Struct, frozen=True):
    kind: BufferKind
    """A recurrent state counts as `kv`."""
    device: str
    size_bytes: int
    on_gpu: bool


class LoggedDevice(Struct, frozen=True):
    """A GPU as the server saw it before it loaded the model."""

    name: str
    description: str = ""
    total_bytes: int | None = None
    free_bytes: int | None = None


class Load(Struct, frozen=True):
    """The latest real load; `--fit` trials are left out."""

    buffers: tuple[Buffer, ...] = ()
    devices: tuple[LoggedDevice, ...] = ()
    offloaded_layers: int | None = None
    """As claimed: current builds claim every layer even with no GPU."""
    total_layers: int | None = None
    flash_attention: bool | None = None
    cpu_features: tuple[str, ...] | None = None
    """As llama.cpp prints them: AVX2, AVX512, NEON."""
    cuda_architectures: tuple[int, ...] | None = None
    """As llama.cpp prints them: 860 is compute capability 8.6."""
    notices: tuple[Notice, ...] = ()


class LoggedRequest(Struct, frozen=True):
    """All that the log has said so far about one request."""

    task: int
    slot: int | None = None
    prompt_tokens: int | None = None
    """The whole prompt, cached tokens included."""
    cached_tokens: int | None = None
    prefilled_tokens: int | None = None
    prefill_progress: float | None = None
    """The share of the whole prompt that is done, cached tokens included."""
    prefill_s: float | None = None
    """The time that `prefilled_tokens` took."""
    decoded_tokens: int | None = None
    decode_s: float | None = None
    finished: bool = False


class Log(Struct, frozen=True):
    load: Load = Load()
    requests: tuple[LoggedRequest, ...] = ()
    """Those that the log has added to since the previous Sample."""
