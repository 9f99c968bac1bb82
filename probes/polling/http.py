"""Small, bounded requests to one server.

The standard library's client follows no redirect and knows no proxy, so the key goes nowhere but
to the endpoint. It also lets us make the socket, and weighs 9 MiB less than httpx.
"""

import io
import select
import socket
import time
from contextlib import closing, nullcontext
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import msgspec

from spilltop.probes.discovery.endpoint import Endpoint
from spilltop.probes.runtime.unavailable import Unavailable
from spilltop.probes.system.network import network_of

T = TypeVar("T")

MAX_ANSWER_BYTES = 16 << 20  # old builds put each slot's whole prompt in /slots
PROMPT_ANSWER_S = 3.0
FIRST_LINK_CHECK_S = 1.0
LINK_CHECK_S = 5.0


class Reply(NamedTuple):
    path: str
    status: int
    body: bytes

    def json(self, shape: type[T]) -> T:
        """Only the fields that `shape` names are decoded, so prompts go no further than here."""
        if self.status != 200:
            raise Unavailable("failed", f"{self.path} answered with status {self.status}")
        try:
            return msgspec.json.decode(self.body, type=shape)
        except msgspec.ValidationError as error:
            problem = str(error).partition(" - at ")[0]
            raise Unavailable("failed", f"{self.path} has an unknown form: {problem}") from None
        except (ValueError, RecursionError):
            raise Unavailable("failed", f"{self.path} did not answer with JSON") from None


class Http:
    def __init__(self, endpoint: Endpoint, key: str | None = None, *, local: bool = True) -> None:
        self.has_key = bool(key)
        self._endpoint, self._local = endpoint, local
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._socket: socket.socket | None = None

    def get(self, path: str, patience_s: float = PROMPT_ANSWER_S) -> Reply:
        """`patience_s` is how long the answer may take to begin."""
        return self._request(path, patience_s)

    def post(self, path: str, body: dict[str, Any]) -> Reply:
        return self._request(path, PROMPT_ANSWER_S, msgspec.json.encode(body))

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def _request(self, path: str, patience_s: float, body: bytes | None = None) -> Reply:
        from http.client import HTTPException  # with ssl, it would delay the first frame

        reused = self._socket is not None
        try:
            return self._exchange(path, patience_s, body)
        except OSError:
            if reused:  # servers hang up on a quiet connection
                return self._request(path, patience_s, body)
            raise Unavailable("failed", f"the connection broke during {path}") from None
        except (HTTPException, ValueError):  # its text could quote what was sent or received
            raise Unavailable("failed", f"{path} did not answer with HTTP") from None

    def _exchange(self, path: str, patience_s: float, body: bytes | None) -> Reply:
        from http.client import HTTPConnection, HTTPResponse

        endpoint = self._endpoint
        sender = HTTPConnection("localhost")
        sender.sock, self._socket = self._socket or self._connect(), None
        headers = self._headers | {"Host": endpoint.authority}
        if body:
            headers["Content-Type"] = "application/json"
        try:
            sender.sock.settimeout(PROMPT_ANSWER_S)
            target = quote(endpoint.prefix, safe="/%") + path
            sender.request("POST" if body else "GET", target, body, headers)
            answer: Any = _Answer(sender.sock, path, patience_s)
            if not self._local:
                self._watch_link(sender.sock, patience_s)
            with HTTPResponse(answer) as response:
                response.begin()
                content = response.read(MAX_ANSWER_BYTES)
                if response.length:  # it promised more
                    raise ConnectionError
                if not response.will_close:
                    self._socket, sender.sock = sender.sock, None
                return Reply(path, response.status, content)
        finally:
            sender.close()

    def _watch_link(self, connection: socket.socket, patience_s: float) -> None:
        """A prefill holds an answer up, and so does a dead link. Only that silences /health too."""
        wait_s = FIRST_LINK_CHECK_S
        for _ in range(int(patience_s / LINK_CHECK_S)):
            if select.select([connection], [], [], wait_s)[0]:
                return
            wait_s = LINK_CHECK_S
            with closing(Http(self._endpoint, local=False)) as second:
                second.get("/health")

    def _connect(self) -> socket.socket:
        endpoint = self._endpoint
        try:
            path = endpoint.socket_path
            plain = _connect_to_file(path) if path else _connect_to_port(endpoint)
            return self._secured(plain) if endpoint.secure else plain
        except OSError as error:
            raise Unavailable("failed", f"cannot connect: {error.strerror or error}") from None

    def _secured(self, plain: socket.socket) -> socket.socket:
        import ssl

        context = ssl.create_default_context()
        if self._local:  # its certificate names its public host, and the socket is known to be its
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context.wrap_socket(plain, server_hostname=self._endpoint.host)


class _Answer(io.RawIOBase):
    """A socket that limits the time and size of one whole answer, headers included."""

    def __init__(self, connection: socket.socket, path: str, patience_s: float) -> None:
        self._connection, self._path = connection, path
        self._deadline = time.monotonic() + patience_s
        self._received = 0

    def makefile(self, mode: str) -> io.BufferedIOBase:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            if (left_s := self._deadline - time.monotonic()) <= 0:
                raise TimeoutError
            self._connection.settimeout(left_s)
            count = self._connection.recv_into(buffer)
        except TimeoutError:
            trouble = "answers too slowly" if self._received else "does not answer"
            raise Unavailable("stale", f"{self._path} {trouble}") from None
        if not self._received:
            self._deadline = time.monotonic() + PROMPT_ANSWER_S
        self._received += count
        if self._received > MAX_ANSWER_BYTES:
            raise Unavailable("failed", f"{self._path} sent over {MAX_ANSWER_BYTES >> 20} MiB")
        return count


def _connect_to_port(endpoint: Endpoint) -> socket.socket:
    with network_of(endpoint.network_pid) if endpoint.network_pid else nullcontext():
        connection = socket.create_connection((endpoint.host, endpoint.port), PROMPT_ANSWER_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return connection


def _connect_to_file(path: str) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(PROMPT_ANSWER_S)
        connection.connect(path)
        return connection.dup()
