"""The last hour of Frames, in a few MiB."""

import pickle
import zlib
from bisect import bisect_right
from collections import deque
from typing import NamedTuple

from spilltop.diagnosis.frame import Frame
from spilltop.tui.playback.series import KEPT_S, second_of

BUDGET_BYTES_PER_S = 1200
"""About 4 MiB an hour. Frames that would cost more are kept less often."""
_BATCH_S = 20


class _Batch(NamedTuple):
    first_second: int
    packed: bytes


class Archive:
    """Frames are packed in batches, where all that they share is pickled only once.

    The pickles never leave this process.
    """

    def __init__(self) -> None:
        self._batches: deque[_Batch] = deque()
        self._unpacked: list[Frame] = []
        self._frame_bytes = 0.0
        """What a Frame of the last batch took."""
        self._paid_until_s = float("-inf")

    @property
    def first_second(self) -> int:
        return self._batches[0].first_second if self._batches else second_of(self._unpacked[0])

    def add(self, frame: Frame, *, needed: bool) -> None:
        """Keeps it if the budget allows, or if it is `needed`."""
        second = second_of(frame)
        if second < self._paid_until_s and not needed:
            return
        if self._unpacked and second - second_of(self._unpacked[0]) >= _BATCH_S:
            self._pack()
        self._unpacked.append(frame)
        # A minute's unspent budget carries over, so a burst of work is kept whole.
        self._paid_until_s = max(self._paid_until_s, second - 60)
        self._paid_until_s += self._frame_bytes / BUDGET_BYTES_PER_S
        while self._batches and self.first_second <= second - KEPT_S:
            self._batches.popleft()

    def at(self, second: int) -> Frame:
        """The last one kept at or before this second, or else the oldest."""
        frames = self._unpacked
        if self._batches and second < second_of(frames[0]):
            after = bisect_right(self._batches, second, key=lambda batch: batch.first_second)
            frames = pickle.loads(zlib.decompress(self._batches[max(after - 1, 0)].packed))
        return frames[max(bisect_right(frames, second, key=second_of) - 1, 0)]

    def _pack(self) -> None:
        frames, self._unpacked = self._unpacked, []
        packed = zlib.compress(pickle.dumps(frames), level=3)
        self._batches.append(_Batch(second_of(frames[0]), packed))
        self._frame_bytes = len(packed) / len(frames)
