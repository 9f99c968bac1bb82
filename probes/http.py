"""Small, bounded requests to one server."""

import time
from typing import Any, NamedTuple, TypeVar

import msgspec

from spilltop.probes.endpoint import Endpoint
from spilltop.probes.unavailable import Unavailable

T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20  # old builds put each slot's whole prompt in /slots
PROMPT_ANSWER_S = 3.0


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
    """Follows no redirect, so the key goes nowhere but to the endpoint."""

    def __init__(self, endpoint: Endpoint, key: str | None = None, *, local: bool = True) -> None:
        import httpx  # slow to import, so it waits until a thread of its own needs it

        self.has_key = bool(key)
        direct = local or endpoint.is_loopback
        # A local server's certificate names its public host, and the socket is known to be its own.
        transport = httpx.HTTPTransport(uds=endpoint.socket_path, verify=False) if local else None
        self._client = httpx.Client(
            base_url=endpoint.url,
            headers={"Accept-Encoding": "identity"}
            | ({"Authorization": f"Bearer {key}"} if key else {}),
            transport=transport,
            trust_env=not direct,
        )

    def get(self, path: str, patience_s: float = PROMPT_ANSWER_S) -> Reply:
        return self._request("GET", path, patience_s)

    def post(self, path: str, body: dict[str, Any]) -> Reply:
        return self._request("POST", path, PROMPT_ANSWER_S, body)

    def close(self) -> None:
        self._client.close()

    def _request(
        self, method: str, path: str, patience_s: float, body: dict[str, Any] | None = None
    ) -> Reply:
        import httpx

        timeout = httpx.Timeout(PROMPT_ANSWER_S, read=patience_s)
        try:
            with self._client.stream(method, path, json=body, timeout=timeout) as response:
                deadline, content = time.monotonic() + PROMPT_ANSWER_S, bytearray()
                for chunk in response.iter_raw():
                    content += chunk
                    if len(content) > MAX_BODY_BYTES:
                        raise Unavailable("failed", f"{path} sent over {MAX_BODY_BYTES >> 20} MiB")
                    if time.monotonic() > deadline:
                        raise Unavailable("stale", f"{path} answers too slowly")
                return Reply(path, response.status_code, bytes(content))
        except httpx.TimeoutException:
            raise Unavailable("stale", f"{path} does not answer") from None
        except (httpx.ConnectError, httpx.ProxyError) as error:
            raise Unavailable("failed", f"cannot connect: {error}") from None
        except httpx.HTTPError:  # its text could quote what was sent or received
            raise Unavailable("failed", f"the connection broke during {path}") from None
