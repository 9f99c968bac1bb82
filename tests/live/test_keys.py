"""Who is sent the key, and where it must never show."""

import gzip
import os
import subprocess
from contextlib import closing

import pytest

from spilltop.probes.discovery.scan import identify
from spilltop.probes.discovery.target import Target
from spilltop.probes.sampler import Sampler
from tests.support.load import working
from tests.support.mock_server import MockServer, Tunnel, send
from tests.support.programs import SPILLTOP
from tests.support.users import MONITOR_UID, SERVER_UID, as_user
from tests.support.watcher import source

KEY = "sk-not-for-showing"
FAST = ("--interval", 0.2)


@pytest.fixture
def locked(serve, models):
    """The key is in both its command line and its environment."""

    def start(**options):
        flags = ("-m", models.tiny, "-t", 1, "-c", 1024, "--api-key", KEY)
        server = serve(*flags, env={"LLAMA_API_KEY": KEY}, **options)
        server.client.headers["Authorization"] = f"Bearer {KEY}"
        return server

    return start


def spilltop(*arguments, wrapper=(), **variables):
    command = list(map(str, [*wrapper, *SPILLTOP, *arguments]))
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert "Traceback" not in run.stderr
    return run.stdout + run.stderr


def test_with_the_key_the_phase_is_exact_and_no_output_holds_it(locked, watch, tmp_path):
    server, recording = locked(), tmp_path / "run.spill"
    with MockServer() as proxy, working(server, predict=200):
        variables = {"LLAMA_API_KEY": KEY, "http_proxy": proxy.url, "no_proxy": ""}
        watcher = watch("--url", server.url, "--record", recording, *FAST, env=variables)
        watcher.until_server(phase="decode", phase_source="slots")
    watcher.process.terminate()
    watcher.process.wait()
    report = spilltop("check", "--pid", server.pid, "--for", 1, "--markdown", "--api-key", KEY)
    assert proxy.requests == []
    for output in (str(watcher.frames), report, gzip.decompress(recording.read_bytes()).decode()):
        assert "tiny" in output
        assert KEY not in output


def test_the_command_for_root_leaves_the_key_out(locked, watch):
    options = ("--pid", locked().pid, f"--api-key={KEY}", *FAST)
    watcher = watch(*options, wrapper=as_user(MONITOR_UID))
    frame = watcher.until(lambda frame: source(frame, "mapping"), "the sources")
    assert source(frame, "/slots")["state"] == "ok"
    assert source(frame, "mapping")["remedy"].startswith("sudo /")
    assert KEY not in str(watcher.frames)


@pytest.mark.parametrize(("key", "words"), [("", "wants a key"), ("wrong", "refuses the key")])
def test_without_the_key_it_takes_none_from_the_process_and_goes_by_outside_signals(
    locked, watch, key, words
):
    server = locked()
    watcher = watch("--pid", server.pid, *FAST, env={"LLAMA_API_KEY": key})
    assert watcher.until_server(phase="idle")["model"] == "tiny"
    with working(server):
        frame = watcher.until(lambda frame: frame["servers"][0]["phase"] != "idle", "work")
    assert frame["servers"][0]["phase_source"] != "slots"
    assert words in source(frame, "/slots")["detail"]
    assert KEY not in str(watcher.frames)


def test_a_server_that_was_not_named_is_sent_the_key_only_by_its_owner(locked, models, monkeypatch):
    def state_when_discovered(server):
        everything = Target()
        everything.scan = lambda: [identify(server.pid)]  # the machine may run other people's
        with closing(Sampler(everything, 0.1, KEY, None)) as sampler:
            states = (seen.api.state for sample in sampler.samples() for seen in sample.servers)
            return next(state for state in states if state != "connecting")

    theirs = locked(wrapper=as_user(SERVER_UID, models.tiny))
    assert state_when_discovered(locked()) == "ready"
    assert state_when_discovered(theirs) == "locked"
    monkeypatch.setenv("SUDO_UID", str(SERVER_UID))
    assert state_when_discovered(theirs) == "ready"


def test_a_remote_server_is_sent_the_key(locked, watch):
    with Tunnel(locked().port) as tunnel:
        watch("--url", tunnel.url, "--api-key", KEY, *FAST).until_server(phase="idle")
    assert f"Authorization: Bearer {KEY}\r\n".encode() in tunnel.sent


def test_no_error_message_holds_the_key():
    with MockServer(send(f"{KEY}\r\n".encode())) as echo:
        messages = [
            spilltop("check", "--url", echo.url, "--api-key", KEY),
            spilltop("check", "--url", f"http://me:{KEY}@127.0.0.1:{echo.port}"),
            spilltop("check", "--url", echo.url, LLAMA_API_KEY=f"{KEY}\n!"),
            spilltop("check", "--url", echo.url, "--apikey", KEY),
        ]
    assert all(message.startswith("spilltop: ") for message in messages)
    assert [message for message in messages if KEY in message] == []
