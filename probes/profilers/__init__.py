"""Samples one process's hot symbols, apart from the tick and only while it works."""

import threading
import time
from collections import deque
from contextlib import closing
from typing import Literal

from spilltop.probes.profilers.perf import Perf
from spilltop.probes.profilers.py_spy import PySpy
from spilltop.probes.profilers.tool import Tool
from spilltop.probes.readings.profile import HardwareCounters, Hit, Profile
from spilltop.probes.readings.source import SourceState, SourceStatus
from spilltop.probes.runtime.background import drain
from spilltop.probes.runtime.privilege import rerun_as_root
from spilltop.probes.runtime.unavailable import Unavailable

COLLECT_EVERY_S = 0.45  # twice in each tick: every collection wakes two more processes
LINGER_S = 2.5
"""Collection outlasts the work by this much, so that py-spy's last spell can end."""
DETACH_AFTER_IDLE_S = 60.0
FIRST_RETRY_S = 1.0
LONGEST_RETRY_S = 30.0

_MOST_UNREAD_HITS = 10_000
_CLOSING_S = 0.3


class Profiler:
    """perf for a native process, py-spy for a Python one."""

    def __init__(self, pid: int, python: bool) -> None:
        self._pid = pid
        self._name: Literal["perf", "py-spy"] = "py-spy" if python else "perf"
        self._hits: deque[Hit] = deque(maxlen=_MOST_UNREAD_HITS)
        self._counters: HardwareCounters | None = None
        self._retry_s = FIRST_RETRY_S
        self._working = threading.Event()
        self._closed = threading.Event()
        self._report("waiting", "starts when the server works")
        self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
        self._thread.start()

    def read(self, working: bool) -> Profile | None:
        """The hits that arrived since the last call. None while the tool gives none."""
        if working:
            self._working.set()
        elif not self._closed.is_set():
            self._working.clear()
        hits = drain(self._hits)
        if not hits and self._status.state != "ok":
            return None
        return Profile(self._name, hits, self._counters)

    def status(self) -> SourceStatus:
        return self._status

    def close(self) -> None:
        self._closed.set()
        self._working.set()
        self._thread.join(_CLOSING_S)  # a slower child is still ended: see Child

    def _run(self) -> None:
        attach = PySpy if self._name == "py-spy" else Perf
        while self._await_work(None):
            try:
                with closing(attach(self._pid)) as tool:
                    self._sample(tool)
                continue
            except Exception as error:  # a broken source must not take the others with it
                self._status = Unavailable.of(error).status(self._name, self._pid)
            finally:
                self._counters = None
            self._closed.wait(self._retry_s)
            self._retry_s = min(2 * self._retry_s, LONGEST_RETRY_S)

    def _sample(self, tool: Tool) -> None:
        """Returns after long idleness."""
        worked_at = time.monotonic()
        remedy = rerun_as_root() if tool.shortfall else ""
        while not self._closed.wait(COLLECT_EVERY_S):
            if hits := tool.collect():
                self._report("ok", tool.shortfall, remedy)
                self._hits.extend(hits)
                self._retry_s = FIRST_RETRY_S
            self._counters = tool.counters
            if not self._working.is_set() and time.monotonic() - worked_at > LINGER_S:
                tool.rest()
                if not self._await_work(DETACH_AFTER_IDLE_S):
                    return
            if self._working.is_set():
                worked_at = time.monotonic()

    def _await_work(self, timeout_s: float | None) -> bool:
        return self._working.wait(timeout_s) and not self._closed.is_set()

    def _report(self, state: SourceState, detail: str, remedy: str = "") -> None:
        self._status = SourceStatus(self._name, state, detail, remedy, self._pid)
