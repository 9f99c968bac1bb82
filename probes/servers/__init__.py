"""Every kind of server, in the order tried. A new one takes a file and a line."""

from importlib import import_module

from spilltop.probes.servers.base import ServerKind

_MODULES = (
    "ollama",  # before llama_cpp, since its runner can be a llama-server
    "llama_swap",
    "llama_cpp",
    "llama_cpp_python",
    "vllm",
)

KINDS: tuple[ServerKind, ...] = tuple(import_module(f"{__name__}.{m}").KIND for m in _MODULES)

ANY_PROCESS = ServerKind(
    "process", recognises=lambda candidate: True, flags=lambda candidate: {}, has_workers=True
)
"""What a process given by --pid is, when it is none of the above."""
