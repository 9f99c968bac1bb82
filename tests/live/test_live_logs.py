"""The log of a real llama-server, found without being named."""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx
import psutil
import pytest

from spilltop.probes.logs import LogProbe
from tests.support.llama_server import free_port, random_prompt, wait_for
from tests.support.programs import VULKAN_BUILD, llama, missing, program, software_gpu
from tests.support.tmux import Pane

JOURNALD = Path("/usr/lib/systemd/systemd-journald")
# In namespaces of their own, a journal that leaves the machine's alone, and a server logging to it.
PRIVATE_JOURNAL = f"""
mount -t tmpfs none /run && mount -t tmpfs none /var/log && ip link set lo up || exit 77
mkdir -p /run/systemd/journald.conf.d /run/log/journal
printf '[Journal]\\nReadKMsg=no\\nAudit=\\n' >/run/systemd/journald.conf.d/private.conf
{JOURNALD} &
until [ -S /run/systemd/journal/stdout ]; do sleep 0.05; done
"$@"
"""
JOURNAL_READER = """
import json, subprocess, sys, httpx
from spilltop.probes.logs import LogProbe
from tests.support.llama_server import wait_for
server = subprocess.Popen(["systemd-cat", *sys.argv[1:]])
journal = lambda: subprocess.run(["journalctl", "-qocat"], capture_output=True).stdout
wait_for(lambda: b"all slots are idle" in journal(), "the server")
def ask(tokens):
    body = {"prompt": [300] * tokens, "n_predict": 1}
    httpx.post("http://127.0.0.1:8080/completion", json=body, trust_env=False, timeout=60)
ask(10)
wait_for(lambda: b"stop processing" in journal(), "the first request")
probe = LogProbe(server.pid, None)
load = wait_for(probe.read, "the journal", 20).load
ask(20)
requests = wait_for(lambda: [r for r in probe.read().requests if r.finished], "the request")
print(json.dumps([probe.status().detail, len(load.buffers), [r.prompt_tokens for r in requests]]))
"""


def finished_request(probe):
    def finished():
        return [r for r in probe.read().requests if r.finished and r.decoded_tokens]

    [request] = wait_for(finished, "the request in the log", 20)
    return request


@pytest.mark.parametrize("build", [5649, 8224, 9222, "current"])
def test_a_log_file_gives_the_servers_own_timings(serve, models, build):
    server = serve("-m", models.tiny, "-c", 1024, "-t", 1, build=build)
    prompt = random_prompt(200)
    server.complete(prompt, 4)
    wait_for(lambda: "total time" in (text := server.log.read_text()) and "release" in text, "it")
    with closing(LogProbe(server.pid, None)) as probe:
        load = wait_for(probe.read, "the log").load
        assert bool(load.cpu_features) == (build != "current")  # which prints them only at -lv 4
        timings = server.complete(prompt + random_prompt(30), 6)
        request = finished_request(probe)
    assert (request.prompt_tokens, request.decoded_tokens) == (230, 6)
    assert request.cached_tokens == 230 - timings["prompt_n"]
    assert request.prefill_s == pytest.approx(timings["prompt_ms"] / 1000, abs=1e-4)


def answers(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


def test_a_restart_in_one_pane_does_not_inherit_the_earlier_placement(tmp_path, models):
    with closing(Pane(tmp_path, ["sh"], size=(70, 20), env=software_gpu())) as pane:
        shell, layers = psutil.Process(pane.pid), []
        for flags in ("-ngl 2 -lv 4", "-ngl 0"):
            port = free_port()
            command = f"{llama(build=VULKAN_BUILD)} -m {models.tiny} --no-warmup --port {port}"
            pane.press(f"{command} {flags}", "Enter")
            wait_for(lambda port=port: answers(port), "the server")
            pane.wait_for("all slots are idle")
            [server] = shell.children()
            try:
                with closing(LogProbe(server.pid, None)) as probe:
                    wait_for(lambda: (log := probe.read()) and log.load.devices, "its devices")
                    layers.append(probe.read().load.offloaded_layers)
            finally:
                server.kill()
            wait_for(lambda: not shell.children(), "the server to end")
    assert layers == [2, None]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for a journal of its own")
def test_the_journal_gives_the_load_and_only_new_requests(models):
    if not JOURNALD.exists():
        missing("systemd-journald")
    isolated = [program("unshare"), "--mount", "--net", "--pid", "--mount-proc", "--kill-child"]
    if subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("namespaces are not allowed here")
    server = [llama(), "-m", models.tiny, "-t", "1", "-c", "512", "-lv", "4", "--port", "8080"]
    reader = [sys.executable, "-c", JOURNAL_READER, *server]
    command = [*isolated, "sh", "-c", PRIVATE_JOURNAL, "sh", *reader]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == ["the journal", 3, [20]]
