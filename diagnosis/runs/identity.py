"""What a server is recognised by when it comes back as another process."""

import re
import zlib
from collections.abc import Container
from itertools import count
from typing import NamedTuple

from spilltop.diagnosis.runs.naming import model_file_name, model_name
from spilltop.probes.readings.sample import Server

_QUANT = re.compile(r"[-._](ud-)?(i?q\d\w*|tq\d_\d|mxfp4\w*|b?f16|f32)$")


class Marks(NamedTuple):
    """The most telling first. Those of the command line are there on the very first Frame."""

    model_file: str | None
    port: str | None
    """As given. None where a manager chooses it, since that gives one port to many models."""
    model_family: str | None
    """The file's name without its quant."""
    address: str | None
    model_name: str | None

    def likeness(self, other: "Marks") -> tuple[bool, ...]:
        """It sorts by how alike they are, and holds no True if they have nothing in common."""
        return tuple(a is not None and a == b for a, b in zip(self, other, strict=True))


def marks_of(server: Server) -> Marks:
    launch = server.launch
    file = model_file_name(launch)
    port = launch.flags.get("--port") or launch.flags.get("--host") or f"{launch.program}'s own"
    managed = launch.manager_pid is not None
    return Marks(
        model_file=file,
        port=None if managed else port,
        model_family=file and _QUANT.sub("", file.lower()),
        address=None if managed else server.address,
        model_name=model_name(server),
    )


def new_id(server: Server, taken: Container[str]) -> str:
    """Made from what it serves, so that two runs of the monitor agree on it too."""
    marks = marks_of(server)
    subject = marks.model_family or marks.port or ""
    name = f"{server.launch.kind}-{zlib.crc32(ascii(subject).encode()):08x}"
    twins = (f"{name}-{number}" for number in count(2))
    return next(twin for twin in twins if twin not in taken) if name in taken else name
