"""Hot symbols, from perf for a native process and from py-spy for a Python one."""

from spilltop.probes.profilers.perf import Perf
from spilltop.probes.profilers.py_spy import PySpy
from spilltop.probes.profilers.spells import Profiler, Spells
from spilltop.probes.runtime.budget import Budget


class Profilers:
    """One of each tool, for all servers."""

    def __init__(self, budget: Budget) -> None:
        self._perf, self._py_spy = (Spells(tool, budget[tool.name]) for tool in (Perf(), PySpy()))

    def attach(self, pid: int, *, python: bool) -> Profiler:
        return (self._py_spy if python else self._perf).attach(pid)

    def close(self) -> None:
        self._perf.close()
        self._py_spy.close()
