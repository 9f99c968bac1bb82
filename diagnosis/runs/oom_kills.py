"""Says so when a server that vanished was killed for memory."""

from collections.abc import Collection, Sequence

from spilltop.diagnosis.activity.rates import rise
from spilltop.diagnosis.frame import ServerFrame
from spilltop.diagnosis.frame.finding import Finding, Verdict
from spilltop.diagnosis.frame.phase import WORKING
from spilltop.diagnosis.text import size
from spilltop.diagnosis.verdict import verdict_of
from spilltop.probes.readings.sample import Sample, Server

OOM_KILLED = "oom-killed"
EXIT_LAG_S = 5.0  # a large process takes a while to go after the kernel has counted the kill


class OomKills:
    def __init__(self, ignored: Collection[str]) -> None:
        self._muted = OOM_KILLED in ignored
        self._kill_seen_at = float("-inf")
        self._finding: Finding | None = None

    def update(
        self, before: Sample | None, after: Sample, servers: Sequence[ServerFrame]
    ) -> list[tuple[Finding, Verdict]]:
        """The finding stands until a server works again."""
        if self._muted or before is None or before.host is None or after.host is None:
            return []
        if any(server.phase in WORKING for server in servers):
            self._finding = None
        if rise(before.host.paging.oom_kills, after.host.paging.oom_kills):
            self._kill_seen_at = after.taken_at
        if after.taken_at - self._kill_seen_at <= EXIT_LAG_S:
            alive = {server.launch.pid for server in after.servers}
            for server in before.servers:
                is_manager = server.state == "empty"
                if server.launch.pid not in alive and not is_manager:
                    self._finding = _killed(server, before, after.wall_time)
        return [(self._finding, verdict_of(self._finding, "KILLED"))] if self._finding else []


def _killed(server: Server, before: Sample, time: float) -> Finding:
    evidence = ["the kernel counted an out-of-memory kill as the process went"]
    limit = server.memory_limit
    if server.process and server.process.anonymous_bytes:
        evidence.append(
            f"it last held {size(server.process.anonymous_bytes)}, besides mapped files"
        )
    if limit:
        evidence.append(f"{limit.file} is {size(limit.limit_bytes)}")
    elif before.host and before.host.ram_available_bytes is not None:
        evidence.append(f"{size(before.host.ram_available_bytes)} of RAM was available")
    more = "raise the memory limit" if limit else "free some RAM"
    return Finding(
        id=OOM_KILLED,
        severity="critical",
        pid=server.launch.pid,
        title=f"{server.launch.program} (pid {server.launch.pid}) was killed for lack of memory",
        evidence=tuple(evidence),
        fix=f"{more}, or use a smaller context or model",
        raised_time=time,
    )
