"""Gathers one server's sources into its reading."""

import time
from pathlib import Path

from spilltop.probes.discovery import Found
from spilltop.probes.endpoint import Endpoint
from spilltop.probes.inquiry import Inquiry
from spilltop.probes.logs import LogProbe
from spilltop.probes.profilers import Profiler
from spilltop.probes.readings.gpu import GpuSurvey
from spilltop.probes.readings.sample import Server
from spilltop.probes.readings.source import SourceStatus
from spilltop.probes.readings.system import Process
from spilltop.probes.system.cgroup import CgroupProbe
from spilltop.probes.system.process import ProcessProbe

WORKING_CPUS = 0.1
WORKING_SM_PERCENT = 10
STARVED_CPUS = 0.2  # run-queue wait from which it is worth finding out who else runs


class ServerProbe:
    def __init__(
        self, found: Found, key: str | None, remote: Endpoint | None, log_path: Path | None
    ) -> None:
        self.found = found
        self.working = False
        self.starved = False
        launch, pid = found.launch, found.launch.pid
        self._inquiry = Inquiry(found, key, remote)
        self._process = ProcessProbe(pid, launch.started_at) if pid else None
        self._cgroup = CgroupProbe(pid) if pid else None
        self._earlier: tuple[float, Process] | None = None
        self._profiler = self._log = None
        if not found.is_manager:
            self._profiler = Profiler(pid, found.is_python) if pid else None
            if log_path or (pid and launch.kind in ("llama.cpp", "ollama", "llama-cpp-python")):
                self._log = LogProbe(pid, log_path or _own_log_file(found))

    def read(self, survey: GpuSurvey) -> tuple[Server, tuple[SourceStatus, ...]] | None:
        """None once the process has gone. Never blocks."""
        process = self._process.read() if self._process else None
        if self._process and process is None:
            return None
        known, api = self._inquiry.read()
        gpu_busy = self._inquiry.gate.gpu_busy = any(
            user.pid == self.found.launch.pid and (user.sm_percent or 0) >= WORKING_SM_PERCENT
            for gpu in survey.gpus
            for user in gpu.processes or ()
        )
        cpus, waiting = self._load_since_last(process) if process else (0, 0)
        self.working = self._inquiry.in_progress or gpu_busy or cpus >= WORKING_CPUS
        self.starved = waiting >= STARVED_CPUS
        serving = self.working and not (api and api.state in ("connecting", "loading"))
        server = Server(
            launch=self.found.launch,
            address=known.endpoint.address if known.endpoint else None,
            api=api,
            process=process,
            cgroup=self._cgroup.read() if self._cgroup else None,
            image=known.image,
            model=known.model,
            log=self._log.read() if self._log else None,
            profile=self._profiler.read(serving) if self._profiler else None,
        )
        others = (source.status() for source in (self._log, self._profiler) if source)
        return server, (*known.statuses, *others)

    def close(self) -> None:
        for source in (self._inquiry, self._profiler, self._log):
            if source:
                source.close()

    def _load_since_last(self, process: Process) -> tuple[float, float]:
        """CPUs used, and CPUs' worth of waiting."""
        now = time.monotonic()
        (then, before), self._earlier = self._earlier or (now - 1, process), (now, process)
        waited_s = _waited_s(process) - _waited_s(before)
        return (process.cpu_s - before.cpu_s) / (now - then), waited_s / (now - then)


def _waited_s(process: Process) -> float:
    return sum(thread.waiting_s or 0 for thread in process.threads)


def _own_log_file(found: Found) -> Path | None:
    name, folder = found.launch.flags.get("--log-file"), f"/proc/{found.launch.pid}"
    if not name:
        return None
    return Path(name) if name.startswith("/") else Path(folder, "cwd", name)
