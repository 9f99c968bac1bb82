"""A server in namespaces of its own. The "host" is a private network too."""

import subprocess

import psutil
import pytest

from spilltop.probes.discovery import target
from spilltop.probes.discovery.endpoint import parse_url
from spilltop.probes.system.network import network_of
from tests.support.containers import ADDRESS, container, private_network
from tests.support.llama_server import wait_for
from tests.support.load import until_decoding
from tests.support.mock_server import MockServer
from tests.support.users import MONITOR_UID, as_user
from tests.support.watcher import source

LIMIT_BYTES = 1 << 30
FAST = ("--interval", 0.2)
PORT_AS_A_VARIABLE = ["sh", "-c", 'export LLAMA_ARG_PORT=$2; shift 2; exec "$0" "$@"']


@pytest.fixture
def box():
    with private_network(), container() as box:
        box.group.limit_memory(LIMIT_BYTES)
        yield box


@pytest.fixture
def neighbour(box):
    """Another program, which has the server's port number on the host's loopback."""
    with MockServer() as neighbour:
        yield neighbour


@pytest.fixture
def serve_inside(box, neighbour, serve, models, tmp_path):
    """Its `pid` is the host's number for it, and its model is in a folder that only it can see."""
    folder = tmp_path / "models"
    folder.mkdir()
    box.run('mount -t tmpfs tmpfs "$1"; cp "$2" "$1"', folder, models.tiny)

    def start(*flags, wrapper=()):
        with network_of(box.init_pid):
            flags = ("-m", folder / "tiny.gguf", "-t", 1, "-c", 1024, *flags)
            server = serve(*flags, wrapper=[*box.wrapper, *wrapper], port=neighbour.port)
        server.pid = psutil.Process(server.pid).children()[0].pid
        return server

    return start


def test_root_on_the_host_sees_all_of_a_server_that_listens_only_inside(
    box, neighbour, serve_inside, watch
):
    server = serve_inside()
    watcher = watch("--pid", server.pid, *FAST)
    with network_of(box.init_pid):
        seen = until_decoding(server, watcher, phase_source="slots")
    assert (seen["pid"], seen["quant"]) == (server.pid, "Q8_0")
    assert seen["placement"]["total_layers"] == 5
    assert seen["memory"]["limit_bytes"] == LIMIT_BYTES
    assert neighbour.requests == []


@pytest.mark.parametrize("wrapper", [(), PORT_AS_A_VARIABLE], ids=["flag", "variable"])
def test_an_ordinary_user_reaches_it_over_the_bridge(box, neighbour, serve_inside, watch, wrapper):
    box.join_bridge()
    server = serve_inside("--host", "0.0.0.0", wrapper=wrapper)
    watcher = watch("--pid", server.pid, *FAST, wrapper=as_user(MONITOR_UID))
    with network_of(box.init_pid):
        seen = until_decoding(server, watcher, phase_source="slots")
    assert seen["address"] == f"{ADDRESS}:{server.port}"
    assert neighbour.requests == []


def test_an_ordinary_user_reads_the_header_of_a_model_in_a_volume(
    box, serve_inside, watch, models, tmp_path
):
    box.run('mount --bind "$2" "$1/models/tiny.gguf"', tmp_path, models.tiny)
    watcher = watch("--pid", serve_inside().pid, *FAST, wrapper=as_user(MONITOR_UID, models.tiny))
    frame = watcher.until(lambda f: f["servers"] and f["servers"][0]["quant"], "the header")
    assert frame["servers"][0]["quant"] == "Q8_0"


def test_with_no_way_in_it_asks_for_root_and_leaves_the_hosts_port_alone(
    box, neighbour, serve_inside, watch
):
    box.join_bridge()
    server = serve_inside()
    watcher = watch("--pid", server.pid, *FAST, wrapper=as_user(MONITOR_UID))
    frame = watcher.until(lambda f: (source(f, "http") or {}).get("state") == "denied", "denial")
    assert source(frame, "http")["remedy"].startswith("sudo /")
    assert frame["servers"][0]["memory"]["limit_bytes"] == LIMIT_BYTES
    assert neighbour.requests == []


def test_a_url_leads_to_the_container_only_by_its_address_or_a_published_port(
    box, neighbour, serve_inside, tmp_path
):
    def pid_at(url):
        return target.by_url(parse_url(url), None).scan()[0].launch.pid

    box.join_bridge()
    server = serve_inside("--host", "0.0.0.0")
    assert pid_at(f"{ADDRESS}:{server.port}") == server.pid
    assert pid_at(neighbour.url) is None

    stand_in = tmp_path / "docker-proxy"  # it has Docker's command line, and forwards nothing
    stand_in.write_text("#!/bin/sh\nread -r line\n")
    stand_in.chmod(0o755)
    options = "-proto tcp -host-ip 0.0.0.0 -host-port 81 -container-ip {} -container-port {}"
    command = [stand_in, *options.format(ADDRESS, server.port).split()]
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        assert pid_at("localhost:81") == server.pid
    with subprocess.Popen(
        [*as_user(MONITOR_UID, stand_in), *command], stdin=subprocess.PIPE
    ) as sham:
        wait_for(lambda: psutil.Process(sham.pid).name() == stand_in.name, "the script")
        with pytest.raises(target.TargetError, match="Connection refused"):
            pid_at("localhost:81")


def test_another_container_on_the_same_port_is_not_taken_for_a_restart(serve_inside, serve, models):
    server = serve_inside()
    watched = target.by_pid(server.pid)
    with container() as other, network_of(other.init_pid):
        serve("-m", models.tiny, "-c", 256, wrapper=other.wrapper, port=server.port)
        assert [found.launch.pid for found in watched.scan()] == [server.pid]
        psutil.Process(server.pid).kill()
        server.process.wait()
        assert watched.scan() == []
        restarted = serve_inside()
        assert [found.launch.pid for found in watched.scan()] == [restarted.pid]


def test_a_monitor_inside_the_container_sees_the_containers_limits(box, serve_inside, watch):
    box.group.limit_cpu(1.5)
    server = serve_inside()
    watcher = watch("--url", server.url, *FAST, wrapper=box.wrapper)
    with network_of(box.init_pid):
        seen = until_decoding(server, watcher, phase_source="slots")
    psutil.Process(watcher.process.pid).children()[0].terminate()  # nsenter passes on no signal
    assert seen["pid"] not in (None, server.pid)
    assert (seen["memory"]["limit_bytes"], seen["cpu"]["cpus_allowed"]) == (LIMIT_BYTES, 1.5)
