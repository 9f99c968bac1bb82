"""Where a server answers. It comes from the process's own socket: no port is ever scanned."""

import ipaddress
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

import psutil

from spilltop.probes.readings.sample import Launch
from spilltop.probes.system.image import open_files
from spilltop.probes.system.sockets import Listener, listeners
from spilltop.probes.unavailable import Unavailable

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    prefix: str = ""
    secure: bool = False
    socket_path: str | None = None

    @property
    def address(self) -> str:
        """As the user knows it."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return self.host if self.socket_path else f"{host}:{self.port}"

    @property
    def url(self) -> str:
        place = "localhost" if self.socket_path else self.address
        return f"{'https' if self.secure else 'http'}://{place}{self.prefix}"

    @property
    def is_loopback(self) -> bool:
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host.rstrip(".").rpartition(".")[2] == "localhost"
        address = getattr(address, "ipv4_mapped", None) or address
        return address.is_loopback or address.is_unspecified


def parse_url(text: str) -> Endpoint:
    """Raises ValueError, which says what is wrong. An OpenAI client's `/v1` ending is dropped."""
    parts = urlsplit(text if "://" in text else f"http://{text}")
    if parts.scheme not in ("http", "https"):
        raise ValueError("it must begin with http:// or https://")
    if parts.username or parts.password:
        raise ValueError("pass a key with --api-key, not in the URL")
    if not parts.hostname or not text.isprintable() or " " in text:
        raise ValueError("it names no host")
    secure = parts.scheme == "https"
    prefix = parts.path.rstrip("/").removesuffix("/v1")
    return Endpoint(parts.hostname, parts.port or (443 if secure else 80), prefix, secure)


def find_endpoint(launch: Launch, default_ports: Collection[int]) -> Endpoint | None:
    """None while the process does not listen yet."""
    pid, flags = launch.pid, launch.flags
    if pid is None:
        return None
    prefix, secure = flags.get("--api-prefix", "").rstrip("/"), "--ssl-cert-file" in flags
    if (path := flags.get("--host", "")).endswith(".sock"):
        within = "root" if path.startswith("/") else "cwd/"
        reachable = f"/proc/{pid}/{within}{path}" if open_files(pid) else path
        return Endpoint(path, 0, prefix, secure, socket_path=reachable)
    listener = find_listener(launch, default_ports)
    if listener is None:
        return None
    if psutil.LINUX and listener not in listeners():
        # The same port on our own loopback would be some other program's.
        raise Unavailable("missing", "the server listens in another network namespace")
    return Endpoint(_LOOPBACK_FOR.get(listener.host, listener.host), listener.port, prefix, secure)


def find_listener(launch: Launch, default_ports: Collection[int]) -> Listener | None:
    if launch.pid is None:
        return None
    asked = launch.flags.get("--port", "")
    ports = [int(asked)] if asked.isdecimal() and len(asked) < 6 else list(default_ports)
    try:
        candidates = _listeners_of(psutil.Process(launch.pid), ports)
    except psutil.Error:
        return None
    return min(candidates, key=lambda found: (found.port not in ports, found.port), default=None)


def _listeners_of(process: psutil.Process, likely_ports: Collection[int]) -> list[Listener]:
    uid = process.uids().effective
    if not psutil.LINUX:
        listening = (c for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN)
        return [Listener(c.laddr[0], c.laddr[1], uid, 0) for c in listening if c.laddr]
    table, opened = listeners(process.pid), open_files(process.pid)
    if opened is None:  # another user's descriptors are hidden, but a socket's owner is not
        return [found for found in table if found.uid == uid and found.port in likely_ports]
    return [found for found in table if f"socket:[{found.inode}]" in opened]
