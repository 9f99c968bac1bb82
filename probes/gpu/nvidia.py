"""Opens NVML, says why when it cannot, and tries again."""

import ctypes
import time
from pathlib import Path
from typing import TYPE_CHECKING

from spilltop.probes.gpu.backend import Interest, Report
from spilltop.probes.gpu.pci import PciGpu, find_gpus
from spilltop.probes.readings.gpu import Card, DriverProblem, Gpu
from spilltop.probes.readings.source import SourceState, SourceStatus

if TYPE_CHECKING:
    from spilltop.probes.gpu.nvml.session import Session

_NO_PERMISSION, _NOT_LOADED, _NO_LIBRARY, _BLOCKED, _MISMATCH, _NO_GPU = 4, 9, 12, 17, 18, 28
_UNKNOWN = 999
# A failed attempt can write to the kernel's log, so the pause doubles up to this.
_LONGEST_PAUSE_S = 60.0


class NvidiaBackend:
    name = "nvml"

    def __init__(self, root: Path) -> None:
        self._root = root
        self._session: Session | None = None
        self._cards: tuple[Card, ...] = ()
        self._failure = Report()
        self._sleepers: list[PciGpu] = []
        self._failed_since: float | None = None
        self._retry_at = 0.0

    def read(self, interest: Interest) -> Report:
        if self._session is None and self._due():
            self._open()
        if (session := self._session) is None:
            return self._failure
        gpus = session.read(interest.working)
        if session.error is not None:
            session.shut_down()
            self._fail(session.error, find_gpus(self._root, "nvidia"))
            return self._failure
        self._cards = tuple(gpu.card for gpu in gpus)
        self._failed_since = None
        return Report(gpus, (session.status(self.name, gpus),))

    def close(self) -> None:
        if session := self._session:
            session.close()

    def _due(self) -> bool:
        if self._sleepers:
            return not all(card.suspended for card in self._sleepers)
        return time.monotonic() >= self._retry_at

    def _open(self) -> None:
        on_bus = find_gpus(self._root, "nvidia")
        asleep = all(card.driver == "nvidia" and card.suspended for card in on_bus)
        self._sleepers = on_bus if asleep else []
        if self._sleepers:  # opening NVML would wake a laptop's card
            cards = (Card(i, "nvidia", c.name(self._root), c.bus_id) for i, c in enumerate(on_bus))
            status = SourceStatus(self.name, "waiting", "the GPU is suspended, and is left asleep")
            self._failure = Report(tuple(Gpu(card, "suspended") for card in cards), (status,))
            return
        try:
            ctypes.CDLL("libnvidia-ml.so.1")
        except OSError:
            self._fail(_NO_LIBRARY, on_bus)
            return
        # The binding is slow to import and large, so a machine with no driver never loads it.
        from spilltop.probes.gpu.nvml.session import Session

        self._session = Session(self._root, self._cards)

    def _fail(self, code: int, on_bus: list[PciGpu]) -> None:
        now = time.monotonic()
        self._session = None
        self._failed_since = self._failed_since or now
        self._retry_at = now + min(now - self._failed_since, _LONGEST_PAUSE_S)
        if code in (_NO_LIBRARY, _NOT_LOADED, _NO_GPU) and not on_bus and not self._cards:
            self._failure = Report()
            return
        problem, state, detail, remedy = _explain(code, on_bus)
        lost = tuple(Gpu(card, "lost") for card in self._cards)
        self._failure = Report(lost, (SourceStatus(self.name, state, detail, remedy),), problem)


def _explain(code: int, on_bus: list[PciGpu]) -> tuple[DriverProblem | None, SourceState, str, str]:
    if code == _MISMATCH:
        detail = "the NVIDIA library and kernel module differ in version, as after an upgrade"
        return "version-mismatch", "failed", detail, "reboot"
    if code in (_NO_PERMISSION, _BLOCKED, _UNKNOWN):
        remedy = "in a container, restart it; otherwise check access: ls -l /dev/nvidia*"
        return "no-permission", "denied", f"the NVIDIA driver refuses us (error {code})", remedy
    if code == _NO_LIBRARY and any(card.driver == "nvidia" for card in on_bus):
        remedy = "install the package that holds nvidia-smi; give a container --gpus all"
        return None, "missing", "libnvidia-ml.so.1 is not installed", remedy
    if code in (_NO_LIBRARY, _NOT_LOADED, _NO_GPU):
        remedy = "sudo modprobe nvidia; if that fails, install the driver for this kernel"
        return "not-loaded", "missing", "an NVIDIA GPU is present, but not its driver", remedy
    return None, "failed", f"NVML fails with error {code}", "see what nvidia-smi says"
