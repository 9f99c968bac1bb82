"""Counts the TCP segments that a local server sends.

Ollama's runner sends one a token. So they stand in for its write calls, which are closed to others.
"""

from spilltop.probes.system.connections import connections_to


class SentSegments:
    def __init__(self, port: int, uid: int) -> None:
        self._port, self._uid = port, uid
        self._by_socket: dict[int, int] = {}
        self._total = 0

    def read(self) -> int | None:
        """A count that outlasts each connection. None if the server is not on our own network."""
        connections = connections_to(self._port, self._uid)
        if connections is None:
            return None
        before, self._by_socket = self._by_socket, {c.cookie: c.segments_sent for c in connections}
        for cookie, segments in self._by_socket.items():
            self._total += max(segments - before.get(cookie, 0), 0)
        return self._total
