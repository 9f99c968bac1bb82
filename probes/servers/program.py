"""Tells builds apart by the text in their programs, where a command line cannot."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from spilltop.probes.runtime.files import read_text
from spilltop.probes.servers.base import Candidate

_CHUNK_BYTES = 1 << 20
_MOST_CHUNKS = 64  # text comes before the GPU kernels that make a static build large


def program_holds(candidate: Candidate, text: bytes) -> bool:
    """Whether its program, or the library that parses llama.cpp's flags, has the text in it."""
    folder = f"/proc/{candidate.pid}"
    if candidate.environment is None:  # another user's, known only by the name that it gives
        paths = {candidate.argv[0]} if candidate.argv[0].startswith("/") else set()
    else:
        mapped = read_text(f"{folder}/maps").splitlines()
        libraries = (line[line.index("/") :] for line in mapped if "/libllama-common" in line)
        paths = {f"{folder}/exe", *(f"{folder}/root{library}" for library in libraries)}
    for path in map(Path, paths):
        with suppress(OSError):
            if path.is_file() and _holds(path, path.stat().st_mtime_ns, text):
                return True
    return False


@lru_cache
def _holds(path: Path, version: int, text: bytes) -> bool:
    with path.open("rb") as file:
        chunk = b""
        for _ in range(_MOST_CHUNKS):
            chunk = chunk[-len(text) :] + file.read(_CHUNK_BYTES)
            if text in chunk:
                return True
    return False
