"""PCIe traffic from the driver's byte counters, which miss no burst.

The counters have 32 bits, so a full gen 5 link wraps them every 68 ms. A thread reads them faster
than that, and only while somebody wants the figures.
"""

import threading
import time
from typing import NamedTuple

import pynvml

from spilltop.probes.readings.gpu import Link

_FIELDS = (198, 197)  # bytes received and sent; driver 555 or newer
_WRAP_BYTES = 1 << 32
_FASTEST_BYTES_PER_S = 63e9  # assumed for a link that is not known
_POLL_SHARE_OF_WRAP = 0.7
_LONGEST_POLL_S = 0.25


class Totals(NamedTuple):
    rx_bytes: int = 0
    tx_bytes: int = 0
    watched_s: float = 0.0


class Counter:
    """One card's counters, unwrapped."""

    def __init__(self, raw_handle: object, link: Link | None) -> None:
        self.wrap_s = _WRAP_BYTES / ((link and link.bytes_per_s) or _FASTEST_BYTES_PER_S)
        self._raw_handle = raw_handle
        self._previous: tuple[float, int, int] | None = None
        self._totals = self._taken = Totals()

    def poll(self) -> bool:
        """Whether the driver has the counters."""
        asked_at = time.monotonic()
        try:
            received, sent = pynvml.nvmlDeviceGetFieldValues(self._raw_handle, _FIELDS)
        except pynvml.NVMLError:
            return False
        if received.nvmlReturn or sent.nvmlReturn:
            return False
        rx, tx = received.value.uiVal, sent.value.uiVal  # of a wider counter, the low half serves
        previous, self._previous = self._previous, (asked_at, rx, tx)
        # After a longer gap, the number of wraps is anyone's guess.
        if previous and time.monotonic() - previous[0] < self.wrap_s:
            self._totals = Totals(
                self._totals.rx_bytes + (rx - previous[1]) % _WRAP_BYTES,
                self._totals.tx_bytes + (tx - previous[2]) % _WRAP_BYTES,
                self._totals.watched_s + asked_at - previous[0],
            )
        return True

    def take_rates(self) -> tuple[float, float] | None:
        """Bytes received and sent per second since the last call, if any time was watched."""
        before, now = self._taken, self._totals
        self._taken = now
        if (span_s := now.watched_s - before.watched_s) <= 0:
            return None
        return (now.rx_bytes - before.rx_bytes) / span_s, (now.tx_bytes - before.tx_bytes) / span_s


class Poller:
    def __init__(self) -> None:
        self._counters: list[Counter] = []
        self._wanted = threading.Event()
        self._closed = False
        threading.Thread(target=self._run, name="pcie", daemon=True).start()

    def watch(self, counters: list[Counter]) -> None:
        self._counters = counters
        if counters:
            self._wanted.set()

    def close(self) -> None:
        self._closed = True
        self._wanted.set()

    def _run(self) -> None:
        while not self._closed:
            if counters := self._counters:
                pause_s = _POLL_SHARE_OF_WRAP * min(counter.wrap_s for counter in counters)
                due_at = time.monotonic() + min(pause_s, _LONGEST_POLL_S)
                for counter in counters:
                    counter.poll()
                time.sleep(max(due_at - time.monotonic(), 0.01))
            else:
                self._wanted.wait()
                self._wanted.clear()
