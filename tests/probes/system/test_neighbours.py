import os
import shutil

import psutil

from spilltop.probes.readings.sample import Launch
from spilltop.probes.system import neighbours
from spilltop.probes.system.neighbours import NeighbourSurvey
from tests.support.llama_server import wait_for

SPIN = "while :; do :; done"


def busy_pids(*servers):
    survey = NeighbourSurvey()
    survey.servers = servers
    return {neighbour.pid for neighbour in survey.read()}


def test_the_monitor_and_its_children_are_nobodys_rivals(spawn, monkeypatch):
    monkeypatch.setattr(neighbours, "BUSY_CPUS", 0.001)
    monkeypatch.setattr(neighbours, "LISTED", 1000)
    child, _ = spawn("sh", "-c", SPIN)
    assert not busy_pids() & {os.getpid(), child.pid}
    monkeypatch.setattr(os, "getpid", lambda: -1)
    assert child.pid in busy_pids()


def test_a_servers_child_manager_and_rpc_server_count_as_that_server(spawn, tmp_path, monkeypatch):
    monkeypatch.setattr(neighbours, "BUSY_CPUS", 0.001)
    monkeypatch.setattr(neighbours, "LISTED", 1000)
    server, _ = spawn("sh", "-c", f"({SPIN}) & wait")
    [child] = wait_for(psutil.Process(server.pid).children, "its child")
    manager, _ = spawn("sh", "-c", SPIN)
    rpc, _ = spawn(shutil.copy("/bin/sh", tmp_path / "ggml-rpc-server"), "-c", SPIN)
    ours = {server.pid, child.pid, manager.pid, rpc.pid}
    monkeypatch.setattr(os, "getpid", lambda: -1)  # or all would be the monitor's children
    assert busy_pids(Launch("llama.cpp", server.pid)) & ours == ours - {child.pid}
    helped = Launch(
        "llama.cpp", server.pid, flags={"--rpc": "localhost:1"}, manager_pid=manager.pid
    )
    assert busy_pids(helped) & ours == {server.pid}
