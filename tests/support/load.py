"""Gives a real server something to do."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.watcher import finding


def working(server, clients=1, predict=48):
    """Keeps the server decoding."""
    return repeating(lambda: server.complete(8, predict), clients)


@contextmanager
def repeating(request, clients=1):
    """Work that lasts for the length of the block, however fast the machine is."""
    stop = threading.Event()

    def ask():
        while not stop.is_set():
            request()

    with ThreadPoolExecutor(clients) as pool:
        asking = [pool.submit(ask) for _ in range(clients)]
        try:
            yield
        finally:
            stop.set()
        for client in asking:
            client.result()


def until_decoding(server, watcher, **fields):
    """The server's first Frame in decode, under a load that ends there."""
    with working(server, predict=200):
        return watcher.until_server(phase="decode", **fields)


def until_thrashing(server, watcher, group, model):
    """Leaves the group room for half of the model, and returns the first Frame that says so."""
    with working(server):
        watcher.until_server(phase="decode")
        group.limit_memory(group.anonymous_bytes() + model.stat().st_size // 2)
        try:
            return watcher.until(lambda frame: finding(frame, "thrashing"), "thrashing")
        finally:
            group.limit_memory(None)
