"""The last hour of Frames, in a few MiB."""

import pickle
import zlib
from bisect import bisect_right
from collections import deque
from typing import NamedTuple

from spilltop.diagnosis.frame import Frame
from spilltop.tui.playback.series import KEPT_S

BUDGET_BYTES_PER_S = 1200
"""About 4 MiB an hour. Frames that would cost more are kept less often."""
_BASE_LIFE_S = 120
_ENTRY_OVERHEAD_BYTES = 150


class Snapshot(NamedTuple):
    frame: Frame
    seats: tuple[int, ...]
    """One for each of the Frame's servers. A restarted server gets its old seat."""

    @property
    def second(self) -> int:
        return round(self.frame.elapsed_s)


class _Entry(NamedTuple):
    second: int
    packed_base: bytes
    packed: bytes


class Archive:
    """Each Frame is compressed against a recent one, its base, which it mostly repeats.

    The pickles never leave this process.
    """

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque()
        self._base = self._packed_base = b""
        self._base_second = 0
        self._paid_until_s = float("-inf")

    @property
    def first_second(self) -> int:
        return self._entries[0].second

    def add(self, snapshot: Snapshot, *, needed: bool) -> None:
        """Keeps it if the budget allows, or if it is `needed`."""
        second = snapshot.second
        if second < self._paid_until_s and not needed:
            return
        encoded = pickle.dumps(snapshot)
        cost_bytes = _ENTRY_OVERHEAD_BYTES
        outgrown = len(encoded) > 1.2 * len(self._base)
        if outgrown or second - self._base_second >= _BASE_LIFE_S:
            self._base, self._packed_base = encoded, zlib.compress(encoded)
            self._base_second = second
            cost_bytes += len(self._packed_base)
        packer = zlib.compressobj(level=4, memLevel=5, zdict=self._base)
        packed = packer.compress(encoded) + packer.flush()
        self._entries.append(_Entry(second, self._packed_base, packed))
        # A minute's unspent budget carries over, so a burst of work is kept whole.
        self._paid_until_s = max(self._paid_until_s, second - 60)
        self._paid_until_s += (cost_bytes + len(packed)) / BUDGET_BYTES_PER_S
        while self.first_second <= second - KEPT_S:
            self._entries.popleft()

    def at(self, second: int) -> Snapshot:
        """The last one kept at or before this second, or else the oldest."""
        after = bisect_right(self._entries, second, key=lambda entry: entry.second)
        entry = self._entries[max(after - 1, 0)]
        unpacker = zlib.decompressobj(zdict=zlib.decompress(entry.packed_base))
        snapshot: Snapshot = pickle.loads(unpacker.decompress(entry.packed))
        return snapshot
