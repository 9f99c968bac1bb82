from contextlib import ExitStack

import pytest

from tests.support.llama_server import LlamaServer
from tests.support.watcher import Watcher


@pytest.fixture
def serve(tmp_path):
    """Starts llama-servers, and ends them with the test."""
    servers = []

    def start(*flags, wait=True, **options):
        server = LlamaServer(tmp_path / f"server-{len(servers)}.log", *flags, **options)
        servers.append(server)
        return server.wait_until_ready() if wait else server

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def watch():
    """Starts `spilltop watch --json`, and ends it with the test."""
    with ExitStack() as cleanup:

        def start(*options, **settings):
            watcher = Watcher(*options, **settings)
            cleanup.callback(watcher.stop)
            return watcher

        yield start
