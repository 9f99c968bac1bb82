import signal
import socket
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from tests.support.llama_server import free_port, wait_for
from tests.support.programs import ROOT, SPILLTOP, program

CONFIG = """
global: {{scrape_interval: 500ms, scrape_timeout: 500ms, evaluation_interval: 1s}}
rule_files: ["{rules}"]
scrape_configs:
  - {{job_name: spilltop, static_configs: [{{targets: ["{target}"]}}]}}
"""


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def exporting(server):
    options = ("--pid", server.pid, "--listen", "0", "--interval", 0.5)
    with running(*SPILLTOP, "export", *options, stderr=subprocess.PIPE) as process:
        yield process, process.stderr.readline().removeprefix("Serving ").strip()


def get(url, **params):
    return httpx.get(url, params=params, trust_env=False, timeout=30)


@pytest.fixture
def server(serve, models):
    return serve("-m", models.tiny, "-c", 8192, "-np", 1, "-t", 1)


def test_a_real_prometheus_sees_a_real_server_work_and_go(server, tmp_path):
    port = free_port()

    def query(expression):
        try:
            reply = get(f"http://127.0.0.1:{port}/api/v1/query", query=expression)
        except httpx.TransportError:
            return []
        return reply.json()["data"]["result"] if reply.is_success else []

    def speed_is_seen():
        server.complete(16, 1500)
        return query('spilltop_server_recent_tokens_per_second{phase="decode"} > 0')

    with exporting(server) as (_, url):
        config = tmp_path / "prometheus.yml"
        rules, target = ROOT / "deploy" / "alerts.yml", httpx.URL(url).netloc.decode()
        config.write_text(CONFIG.format(rules=rules, target=target))
        with running(
            program("prometheus"),
            f"--config.file={config}",
            f"--storage.tsdb.path={tmp_path / 'data'}",
            f"--web.listen-address=127.0.0.1:{port}",
        ):
            wait_for(lambda: query("spilltop_servers == 1"), "a scrape")
            (speed,) = wait_for(speed_is_seen, "a decode speed")
            assert "tiny" in speed["metric"]["server"]
            assert query(f"spilltop_server_pid == {server.pid}")
            assert query("spilltop_server_layers == 5")
            check = [program("promtool"), "check", "metrics"]
            subprocess.run(check, input=get(url).content, check=True)
            server.stop()
            wait_for(lambda: query('ALERTS{alertname="LlmServerGone"}'), "the alert")
            assert not query("spilltop_server_phase")


def test_scrapes_are_answered_while_the_server_is_stopped_and_sigterm_is_quiet(server):
    with exporting(server) as (process, url):
        assert url.startswith("http://127.0.0.1:")
        wait_for(lambda: 'phase="idle",server="tiny"} 1.0' in get(url).text, "an idle server")
        server.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: 'phase="stalled",server="tiny"} 1.0' in get(url).text, "the stall")
        with socket.create_connection(("127.0.0.1", httpx.URL(url).port)):  # says nothing
            assert "spilltop_frame_stale 0.0" in get(url).text
        process.terminate()
        assert process.communicate(timeout=30)[1] == ""
        assert process.returncode == 128 + signal.SIGTERM
