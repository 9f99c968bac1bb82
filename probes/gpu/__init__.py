"""Reads the GPUs of every vendor, apart from the tick."""

import time
from collections.abc import Collection
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from spilltop.probes.gpu.backend import Backend, Interest, Report
from spilltop.probes.gpu.drm import DrmBackend
from spilltop.probes.gpu.jetson import JetsonBackend
from spilltop.probes.gpu.nvidia import NvidiaBackend
from spilltop.probes.readings.gpu import Gpu, GpuState, GpuSurvey
from spilltop.probes.readings.source import SourceStatus
from spilltop.probes.runtime.background import Background
from spilltop.probes.runtime.budget import Allowance

# Drivers average their meters over up to a second, and stall for 0.1 s when a context opens.
_SHORTEST_PERIOD_S = 0.5
# Without persistence mode, the NVIDIA driver takes seconds to start.
_SURVEY_TIMEOUT_S = 5.0
_RESTART_TIMEOUT_S = 30.0


class GpuProbe:
    """`root` is the folder that holds sys/ and proc/."""

    def __init__(
        self, period_s: float, root: Path = Path("/"), allowance: Allowance | None = None
    ) -> None:
        self._interest = Interest()
        # NVIDIA comes first, so that its cards keep the indices that nvidia-smi gives them.
        backends: tuple[Backend, ...] = (
            JetsonBackend.find(root) or NvidiaBackend(root),
            DrmBackend(root),
        )
        self._period_s = max(period_s, _SHORTEST_PERIOD_S)
        self._unanswered_since: dict[Backend, float] = {}
        self._readers = {
            backend: Background(
                backend.name, partial(self._ask, backend), self._period_s, allowance, _is_empty
            )
            for backend in backends
        }

    def follow(self, pids: Collection[int], working: bool) -> None:
        self._interest = Interest(frozenset(pids), working)

    def read(self) -> GpuSurvey:
        gpus: list[Gpu] = []
        problem = None
        for backend, reader in self._readers.items():
            if _starting(reader):
                break  # the indices of the cards that follow are not known yet
            report = reader.newest or Report()
            problem = problem or report.problem
            first_index = gpus[-1].card.index + 1 if gpus else 0
            # Old readings go in any case, but after Ctrl-Z it is not the driver that was silent.
            state: GpuState = "stale" if self._hangs(backend) else "ok"
            for gpu in report.gpus:
                card = replace(gpu.card, index=first_index + gpu.card.index)
                gpus.append(Gpu(card, state) if reader.stale else replace(gpu, card=card))
        return GpuSurvey(tuple(gpus), problem)

    def statuses(self) -> tuple[SourceStatus, ...]:
        found = [s for backend, reader in self._readers.items() for s in _statuses(backend, reader)]
        return tuple(found) or (
            SourceStatus("gpu", "missing", "no NVIDIA, AMD or Intel GPU found"),
        )

    def wait(self, timeout_s: float) -> None:
        """Give the first reading a moment to arrive."""
        deadline = time.monotonic() + timeout_s
        for reader in self._readers.values():
            reader.wait(max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        for backend, reader in self._readers.items():
            reader.close()
            backend.close()

    def _ask(self, backend: Backend) -> Report:
        self._unanswered_since.setdefault(backend, time.monotonic())
        report = backend.read(self._interest)
        del self._unanswered_since[backend]
        return report

    def _hangs(self, backend: Backend) -> bool:
        now = time.monotonic()
        patience_s = _RESTART_TIMEOUT_S if _released(self._readers[backend]) else self._period_s
        return now - self._unanswered_since.get(backend, now) > patience_s


def survey_once() -> GpuSurvey:
    probe = GpuProbe(_SURVEY_TIMEOUT_S)
    try:
        probe.wait(_SURVEY_TIMEOUT_S)
        return probe.read()
    finally:
        probe.close()


def _is_empty(report: Report) -> bool:
    return report == Report()


def _starting(reader: Background[Report]) -> bool:
    return reader.newest is None and reader.error is None and not reader.stale


def _released(reader: Background[Report]) -> bool:
    return reader.newest is not None and reader.newest.released


def _statuses(backend: Backend, reader: Background[Report]) -> tuple[SourceStatus, ...]:
    if reader.error:
        return (SourceStatus(backend.name, "failed", reader.error),)
    if reader.stale and not _released(reader):
        remedy = "look for the driver's errors: sudo dmesg | tail"
        return (SourceStatus(backend.name, "stale", "the GPU driver does not answer", remedy),)
    if reader.newest is None or reader.stale:
        return (SourceStatus(backend.name, "waiting", "the GPU driver is starting"),)
    return reader.newest.statuses
