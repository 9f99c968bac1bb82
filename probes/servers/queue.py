"""Counts the requests that wait, from the kernel's view of a port. The server is asked nothing."""

import time
from typing import NamedTuple

from spilltop.probes.discovery.endpoint import Endpoint
from spilltop.probes.readings.api import Totals
from spilltop.probes.readings.sample import Launch
from spilltop.probes.system.connections import Connection, connections_to

REFRESH_S = 1.5


class Open(NamedTuple):
    unanswered: int = 0
    """Those that wait, and those at work that stream nothing or nothing yet."""
    streaming: int = 0


class OpenRequests:
    """Those to one port. A client that only polls the server, as we do, is not counted."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._before: dict[int, Connection] = {}
        self._were_open: set[int] = set()
        self._latest: Open | None = None
        self._read_at = float("-inf")

    def read(self) -> Open | None:
        """None if the kernel does not tell."""
        if (now := time.monotonic()) - self._read_at >= REFRESH_S:
            connections = connections_to(self._port)
            self._latest = None if connections is None else self._count(connections)
            self._read_at = now
        return self._latest

    def _count(self, connections: list[Connection]) -> Open:
        unanswered = {c.cookie for c in connections if self._is_unanswered(c)}
        streaming = {c.cookie for c in connections if self._streams(c)} - unanswered
        self._before = {connection.cookie: connection for connection in connections}
        self._were_open = unanswered | streaming
        return Open(len(unanswered), len(streaming))

    def _is_unanswered(self, connection: Connection) -> bool:
        if not (connection.segments_received and connection.segments_sent):
            return bool(connection.segments_received)
        # Within one kernel tick came a quick answer, or a busy client's next request.
        if connection.since_received_ms == connection.since_sent_ms:
            return connection.cookie in self._were_open
        return connection.since_received_ms < connection.since_sent_ms

    def _streams(self, connection: Connection) -> bool:
        before = self._before.get(connection.cookie)
        asked_nothing = before and before.segments_received == connection.segments_received
        return bool(asked_nothing) and connection.has_open_request


def is_countable(launch: Launch, endpoint: Endpoint) -> bool:
    """The kernel tells only of our own network."""
    return bool(launch.pid and endpoint.is_loopback and not endpoint.network_pid)


def queue_behind(running: int, requests: Open, elsewhere: int = 0) -> Totals:
    """`elsewhere` came in by the same port, and are being served by another process."""
    waiting = min(requests.unanswered, sum(requests) - running - elsewhere)
    return Totals(running=running, waiting=max(waiting, 0), waiting_is_bound=True)
