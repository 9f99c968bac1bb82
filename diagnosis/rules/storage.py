"""Where a server reads its model from."""

from pathlib import PurePosixPath

from spilltop.diagnosis.text import plain
from spilltop.probes.readings.sample import Server


def slow_filesystem(server: Server) -> str | None:
    """Its type, if the model lies on a network, shared or user-space filesystem."""
    mounts = server.process.slow_mounts if server.process else {}
    if not mounts:
        return None
    # The first two have their links resolved.
    known = (
        *(server.model.files if server.model else ()),
        *(span.file for span in server.mapped),
        server.launch.flags.get("--model", ""),
    )
    path = PurePosixPath(known[0])
    point = next((str(p) for p in (path, *path.parents) if str(p) in mounts), "")
    return plain(mounts.get(point) or "") or None
