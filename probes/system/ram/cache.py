"""Remembers a measurement, in a file that is named after the hardware."""

import os
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec

from spilltop.probes.readings.system import RamBandwidth
from spilltop.probes.runtime.files import read_bytes
from spilltop.probes.runtime.privilege import is_root


class Cache:
    def __init__(self, hardware: str) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        name = f"ram-bandwidth-{zlib.crc32(hardware.encode()):08x}.json"
        self._path = Path(home, "spilltop", name)

    def load(self) -> RamBandwidth | None:
        try:
            saved = msgspec.json.decode(read_bytes(self._path) or b"", type=RamBandwidth)
        except msgspec.DecodeError:
            return None
        figures = (saved.read_bytes_per_s, saved.thread_read_bytes_per_s, saved.read_threads)
        return saved if all(figure and figure > 0 for figure in figures) else None

    def save(self, measured: RamBandwidth) -> None:
        with suppress(OSError):
            if self._path.is_absolute() and not self._is_another_users():
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_bytes(msgspec.json.encode(measured))

    def _is_another_users(self) -> bool:
        """sudo can keep the user's home, where root's files would be in the way."""
        nearest = next(folder for folder in self._path.parents if folder.exists())
        return is_root() and nearest.stat().st_uid != 0
