"""Counts the TCP segments that a local server sends, as `ss -ti` shows them to any user.

Ollama's runner sends one a token. So they stand in for its write calls, which are closed to others.
"""

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

# See sock_diag(7), and struct tcp_info in linux/tcp.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_DUMP_REQUEST = 0x301
_INET_DIAG_INFO = 2
_ESTABLISHED, _LISTENING = 1, 10
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBBxI2s46x")
_SOCKET = struct.Struct("=xB42xQ12xI4x")
_ATTRIBUTE = struct.Struct("=HH")
_DATA_SEGMENTS_OUT = struct.Struct("=156xI")
_PATIENCE_S = 0.05


class _Socket(NamedTuple):
    state: int
    cookie: int
    uid: int
    segments: int | None


class SentSegments:
    def __init__(self, port: int, uid: int) -> None:
        self._port, self._uid = port, uid
        self._by_socket: dict[int, int] = {}
        self._total = 0

    def read(self) -> int | None:
        """A count that outlasts each connection. None if the server is not on our own network."""
        try:
            sockets = [found for found in _ask_kernel(self._port) if found.uid == self._uid]
        except (OSError, AttributeError):  # no netlink here
            return None
        if not any(found.state == _LISTENING and found.segments is not None for found in sockets):
            return None
        before, self._by_socket = self._by_socket, {s.cookie: s.segments or 0 for s in sockets}
        for cookie, segments in self._by_socket.items():
            self._total += max(segments - before.get(cookie, 0), 0)
        return self._total


def _ask_kernel(port: int) -> Iterator[_Socket]:
    states, extensions = 1 << _ESTABLISHED | 1 << _LISTENING, 1 << _INET_DIAG_INFO - 1
    request = _REQUEST.pack(
        socket.AF_INET, socket.IPPROTO_TCP, extensions, states, port.to_bytes(2, "big")
    )
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(_PATIENCE_S)
        kernel.send(header + request)
        while True:
            for kind, message in _records(kernel.recv(1 << 16), _HEADER):
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end, or an error
                    return
                info = dict(_records(message[_SOCKET.size :], _ATTRIBUTE)).get(_INET_DIAG_INFO, b"")
                counted = len(info) >= _DATA_SEGMENTS_OUT.size
                state, cookie, uid = _SOCKET.unpack_from(message)
                segments = _DATA_SEGMENTS_OUT.unpack_from(info)[0] if counted else None
                yield _Socket(state, cookie, uid, segments)


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Netlink's messages and attributes both begin with a length and a type, and align to 4."""
    while len(data) >= header.size:
        length, kind = header.unpack_from(data)[:2]
        yield kind, data[header.size : length]
        data = data[max(length + 3 & ~3, header.size) :]
