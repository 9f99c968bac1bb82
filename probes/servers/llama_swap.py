"""llama-swap, a manager. It is never asked anything, since a request can make it load a model."""

from spilltop.probes.servers.base import ServerKind

KIND = ServerKind(
    "llama.cpp",
    recognises=lambda candidate: candidate.program == "llama-swap",
    flags=lambda candidate: {},
    is_manager=lambda candidate: True,
)
