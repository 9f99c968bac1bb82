"""Loopback servers of our own: one that goes wrong on demand, and a tunnel."""

import json
import select
import socket
import socketserver
import struct
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

IDLE_LLAMA = {
    "/props": {"default_generation_settings": {"n_ctx": 4096}, "model_path": "mock.gguf"},
    "/slots": [{"id": 0, "is_processing": False}],
    "/health": {"status": "ok"},
}


class _Loopback(socketserver.ThreadingTCPServer):
    """Serves for the length of a `with` block."""

    daemon_threads = True

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, request, address):
        with suppress(OSError):  # the client may hang up at any point
            super().finish_request(request, address)


class MockServer(_Loopback):
    """Calls `answer` with each request. Until told otherwise, it is an idle llama-server."""

    def __init__(self, answer=None):
        super().__init__(_Request)
        self.answer = answer or pages(IDLE_LLAMA)
        self.requests = []


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, self.headers, self.client_address))
        self.server.answer(self)

    do_POST = do_GET


def reply(body, status=200, headers=""):
    """`body` is bytes, or what to send as JSON."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"HTTP/1.1 {status} -\r\nContent-Length: {len(body)}\r\n{headers}\r\n"
    return lambda request: request.wfile.write(head.encode() + body)


def pages(bodies):
    def answer(request):
        found = request.path in bodies
        reply(bodies.get(request.path, b""), 200 if found else 404)(request)

    return answer


def send(opening, then=b"", pause_s=0):
    """Sends `opening`, and after it `then` over and over. With no `then`, it hangs up."""

    def answer(request):
        request.close_connection = True
        request.wfile.write(opening)
        while then:
            request.wfile.write(then)
            time.sleep(pause_s)

    return answer


def hang(request):
    request.rfile.read()  # until the client gives up


def reset(request):
    request.close_connection = True
    request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    request.connection.close()


_OK = b"HTTP/1.1 200 OK\r\n"
FAULTS = {
    "hangs": (hang, "does not answer"),
    "drips headers": (send(_OK + b"Slow: ", b"x", 0.02), "answers too slowly"),
    "drips a body": (send(_OK + b"\r\n", b" ", 0.02), "answers too slowly"),
    "resets": (reset, "the connection broke"),
    "stops short": (send(_OK + b"Content-Length: 99\r\n\r\n{}"), "the connection broke"),
    "redirects": (reply(b"", 307, "Location: /elsewhere\r\n"), "status 307"),
    "speaks SSH": (send(b"SSH-2.0-OpenSSH_9.6\r\n"), "did not answer with HTTP"),
    "returns HTML": (reply(b"<html>Sign in</html>"), "did not answer with JSON"),
    "returns wrong types": (reply({"total_slots": "four"}), "has an unknown form"),
    "returns NaN": (reply(b'{"total_slots": NaN}'), "did not answer with JSON"),
    "never stops": (send(_OK + b"\r\n", b" " * (1 << 20)), "sent over 16 MiB"),
}
"""Each way to go wrong, with the words in which spilltop names it."""


class Tunnel(_Loopback):
    """Forwards a port to another, as `ssh -L` does. `sent` is all that clients have sent."""

    def __init__(self, far_port):
        super().__init__(_Forward)
        self.far_port = far_port
        self.sent = bytearray()


class _Forward(socketserver.BaseRequestHandler):
    def handle(self):
        near = self.request
        with socket.create_connection(("127.0.0.1", self.server.far_port)) as far:
            while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                if source is near:
                    self.server.sent += data
                (far if source is near else near).sendall(data)
