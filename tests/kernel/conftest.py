"""One guest serves all of these tests. `make test-kernel` names its kernel, and so runs them."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from tests.kernel.guest import Guest, Monitor

KERNEL = os.environ.get("SPILLTOP_KERNEL")
collect_ignore_glob = [] if KERNEL else ["test_*.py"]


@pytest.fixture(scope="session")
def guest(tmp_path_factory, models):
    assert models.dense.exists()  # the guest caches the host's folders, so it must be there first
    with closing(Guest(Path(KERNEL), tmp_path_factory.mktemp("guest"))) as booted:
        yield booted


@pytest.fixture
def monitor(guest):
    """A new one for each test: under emulation, its search for servers soon spends its budget."""
    with closing(Monitor(guest)) as started:
        yield started


@pytest.fixture
def serve(guest, monitor, models):
    """Starts a server, and gives its pid once the monitor sees it decode."""
    pids = []

    def start(*flags, cgroup=""):
        pids.append(guest.serve(models.dense, *flags, cgroup=cgroup))
        monitor.until_decoding(pids[-1])
        return pids[-1]

    yield start
    for pid in pids:
        guest.kill(pid)
