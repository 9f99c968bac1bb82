"""Real connections on loopback, held in each of the states that a client can be in."""

import socket
import time
from contextlib import ExitStack

import pytest

from spilltop.probes.servers import queue
from spilltop.probes.servers.queue import Open, OpenRequests, queue_behind

TICKS_S = 0.03  # the kernel times a connection in ticks of up to 10 ms


@pytest.fixture
def port(monkeypatch):
    """Its count of requests, and a way to connect that gives both ends."""
    monkeypatch.setattr(queue, "REFRESH_S", 0)
    with ExitStack() as sockets:
        listener = sockets.enter_context(socket.create_server(("127.0.0.1", 0)))

        def connect():
            client = sockets.enter_context(socket.create_connection(listener.getsockname()))
            return client, sockets.enter_context(listener.accept()[0])

        yield OpenRequests(listener.getsockname()[1]), connect


def say(speaker, hearer):
    speaker.sendall(b"x")
    hearer.recv(1)


def test_a_request_is_unanswered_and_then_streams(port):
    requests, connect = port
    client, server = connect()
    assert requests.read() == Open(0, 0)
    say(client, server)
    assert requests.read() == Open(unanswered=1)
    time.sleep(TICKS_S)
    say(server, client)
    assert requests.read() == Open(streaming=1)


def test_a_client_that_polls_is_not_counted(port):
    requests, connect = port
    client, server = connect()
    for _ in range(3):
        say(client, server)
        say(server, client)
        assert requests.read() == Open(0, 0)


def test_a_connection_that_once_waited_and_now_polls_is_not_counted(port):
    requests, connect = port
    client, server = connect()
    say(client, server)
    requests.read()
    say(server, client)
    say(client, server)
    time.sleep(TICKS_S)
    say(server, client)
    assert requests.read() == Open(0, 0)
    say(client, server)
    say(server, client)
    assert requests.read() == Open(0, 0)


def test_a_client_that_asks_again_at_once_is_still_counted(port):
    requests, connect = port
    client, server = connect()
    say(client, server)
    requests.read()
    say(server, client)
    say(client, server)
    assert requests.read() == Open(unanswered=1)


@pytest.mark.parametrize(
    ("requests", "elsewhere", "waiting"),
    [
        (Open(3, 0), 0, 2),
        (Open(2, 1), 0, 2),
        (Open(0, 2), 0, 0),
        (Open(2, 0), 1, 0),
        (Open(), 0, 0),
    ],
)
def test_only_unanswered_requests_beyond_the_one_at_work_wait(requests, elsewhere, waiting):
    totals = queue_behind(1, requests, elsewhere)
    assert (totals.waiting, totals.waiting_is_bound) == (waiting, True)
