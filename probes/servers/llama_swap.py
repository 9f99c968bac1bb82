"""llama-swap, a manager. It is never asked anything, since a request can make it load a model."""

from spilltop.probes.servers.base import Candidate, ServerKind, options_in


def _flags(candidate: Candidate) -> dict[str, str]:
    options = options_in(candidate.argv[1:])
    address = options.get("--listen") or options.get("-listen")
    return {"--port": address[0].rpartition(":")[2]} if address else {}


KIND = ServerKind(
    "llama.cpp",
    recognises=lambda candidate: candidate.program == "llama-swap",
    flags=_flags,
    default_ports=(8080,),
    is_manager=lambda candidate: True,
)
