"""What the GPU rules share: a card's meters over a window of work."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from spilltop.diagnosis.case import Case
from spilltop.diagnosis.moment import WINDOW_S, Window
from spilltop.diagnosis.text import GIB
from spilltop.probes.readings.gpu import Card, Gpu

LOADING_GROWTH_BYTES = GIB  # Work allocates less than this; a model that loads, more.


@dataclass(frozen=True)
class Meters:
    card: Card
    readings: Sequence[Gpu]
    """Oldest first."""

    def __str__(self) -> str:
        meters = {"sm": self.sm, "mem": self.mem}
        known = [f"{name} {value:.0f}%" for name, value in meters.items() if value is not None]
        return f"{self.name}: {', '.join(known) or 'load unknown'}"

    @property
    def name(self) -> str:
        return f"GPU {self.card.index}"

    @property
    def sm(self) -> float | None:
        return self.median(lambda gpu: gpu.sm_percent)

    @property
    def mem(self) -> float | None:
        return self.median(lambda gpu: gpu.mem_percent)

    @property
    def rx(self) -> list[float]:
        """Judge these by their mean: a 20 ms sample of the bus falls in a burst or in a gap."""
        return self.values(lambda gpu: gpu.pcie_rx_bytes_per_s)

    @property
    def tx(self) -> list[float]:
        return self.values(lambda gpu: gpu.pcie_tx_bytes_per_s)

    @property
    def loading(self) -> bool:
        """Where no server says so, only VRAM filling up tells a model's load from its work."""
        used = self.values(lambda gpu: gpu.vram_used_bytes)
        return bool(used) and used[-1] - used[0] >= LOADING_GROWTH_BYTES

    def values(self, of: Callable[[Gpu], float | None]) -> list[float]:
        return [value for gpu in self.readings if (value := of(gpu)) is not None]

    def median(self, of: Callable[[Gpu], float | None]) -> float | None:
        values = self.values(of)
        return statistics.median(values) if values else None


def meters_of(case: Case, window: Window) -> list[Meters]:
    """For each of the server's GPUs that answers."""
    return [
        Meters(
            gpu.card, [m.gpus[gpu.card.index] for m in window.moments if gpu.card.index in m.gpus]
        )
        for gpu in case.gpus
        if gpu.state == "ok"
    ]


def total(shares: Sequence[float | None]) -> float | None:
    """The GPUs of a layer split take turns, so their shares of the time add up."""
    return sum(filter(None, shares)) if shares and None not in shares else None


def mean(values: Sequence[float]) -> float:
    return statistics.fmean(values) if values else 0.0


def longest_prefill(case: Case) -> int | None:
    """In tokens, among the requests that the prefill window holds. None if one is not known."""
    longest, covered_s = None, 0.0
    for request in reversed(case.requests):
        tokens = request.prefilled_tokens if request.first_token_s is not None else None
        if request.prompt_tokens is not None:
            tokens = request.prompt_tokens - (request.cached_tokens or 0)
        if tokens is None:
            return None
        longest = max(longest or 0, tokens)
        covered_s += request.first_token_s or WINDOW_S
        if covered_s >= WINDOW_S:
            break
    return longest
