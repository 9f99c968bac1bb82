"""LM Studio's runner, KoboldCpp's stand-in, config.ini, --rpc, and queues that nothing reports."""

import gzip
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from spilltop.probes.discovery.scan import identify
from tests.support.llama_server import free_port, rpc_device
from tests.support.load import repeating, until_decoding, working
from tests.support.mock_server import Tunnel
from tests.support.ollama import Ollama
from tests.support.programs import llama
from tests.support.sysfs import write

FAST = ("--interval", 0.2)
STEADY = ("--interval", 1)  # in a shorter one, a single tick of CPU time looks like work
LONG_BATCHES = ("-ngl", 99, "-t", 1, "-np", 1, "-c", 8192, "-b", 4096, "-ub", 4096, "--no-warmup")
KEY = "made-up-at-each-load"


def test_lm_studios_runner_is_polled_with_its_own_key_which_is_never_shown(
    serve, watch, models, tmp_path
):
    folder = tmp_path / ".lmstudio/extensions/backends/llama.cpp-linux-x86_64-avx2-2.0.0"
    folder.mkdir(parents=True)
    built, recording = Path(llama()).parent, tmp_path / "run.jsonl.gz"
    server = serve(
        *("-m", models.dense, "-t", 1, "-c", 1024, "--api-key", KEY),
        binary=shutil.copy(llama(), folder / "llama-server"),
        env={"LD_LIBRARY_PATH": f"{built}:{built.parent}/lib"},
    )
    server.client.headers["Authorization"] = f"Bearer {KEY}"
    watcher = watch(*FAST, "--record", recording)
    until_decoding(server, watcher, pid=server.pid, kind="lm-studio", phase_source="slots")
    watcher.process.terminate()
    watcher.process.wait()
    recorded = gzip.decompress(recording.read_bytes()).decode()
    assert "lm-studio" in recorded
    assert KEY not in recorded + json.dumps(watcher.frames)


def test_koboldcpp_gives_its_queue_and_the_speed_of_each_request(spawn, watch, models, tmp_path):
    script, port = tmp_path / "koboldcpp.py", free_port()
    shutil.copy(Path(__file__).with_name("koboldcpp_stand_in.py"), script)
    process, _ = spawn(sys.executable, script, "--model", models.tiny, "--port", port)
    watcher = watch(*FAST)
    seen = watcher.until_server(pid=process.pid, kind="koboldcpp", version="1.117", phase="idle")
    assert (seen["model"], seen["context_tokens"]) == ("tiny", 4096)
    url = f"http://127.0.0.1:{port}/api/v1/generate"
    with repeating(lambda: httpx.post(url, trust_env=False, timeout=60), clients=2):
        watcher.until_server(pid=process.pid, queued_requests=1, busy_slots=1)
    seen = watcher.until_server(pid=process.pid, phase="idle", busy_slots=0)
    assert seen["requests"][0]["decode_tokens_per_s"] == pytest.approx(20, rel=0.01)


@pytest.mark.parametrize("build", ["current", 9222])
def test_config_ini_counts_only_for_a_build_that_reads_it(serve, models, tmp_path, build):
    write(tmp_path, {"llama.cpp/config.ini": "[*]\nparallel = 3\n"})
    flags = ("-m", models.tiny, "-t", 1, "-c", 768)
    server = serve(*flags, build=build, env={"XDG_CONFIG_HOME": str(tmp_path)})
    reads_it = server.client.get("/props").json()["total_slots"] == 3
    assert reads_it == (build == "current")
    assert identify(server.pid).launch.flags.get("--parallel") == ("3" if reads_it else None)


def test_a_queue_shows_without_metrics(serve, watch, models):
    server = serve("-m", models.dense, "-t", 1, "-c", 1024, "-np", 1)
    watcher = watch("--pid", server.pid, *FAST)
    with working(server):
        watcher.until_server(phase="decode", queued_requests=0)
    assert not any(seen["queued_requests"] for f in watcher.frames for seen in f["servers"])
    with working(server, clients=3):
        watcher.until_server(queued_requests=2)
    watcher.until_server(phase="idle", queued_requests=0)


def test_the_requests_that_ollamas_daemon_holds_are_counted(watch, models, tmp_path):
    ollama = Ollama(tmp_path)
    try:
        ollama.wait_until_ready().create("dense", models.dense)
        ollama.generate("dense", 8, 1)
        watcher = watch("--pid", ollama.pid, *FAST)
        watcher.until_server(model="dense:latest", phase="idle")
        with repeating(lambda: ollama.generate("dense", 8, 48), clients=3):
            watcher.until_server(phase="decode", queued_requests=2)
        watcher.until_server(phase="idle", queued_requests=0)
    finally:
        ollama.stop()


def test_a_prefill_on_an_rpc_device_is_stalled_only_once_that_is_stopped(serve, watch, models):
    with rpc_device() as (device, address), ThreadPoolExecutor() as pool:
        server = serve("-m", models.dense, *LONG_BATCHES, "--rpc", address)
        watcher = watch("--pid", server.pid, *STEADY)
        watcher.until_server(phase="idle")
        try:
            pool.submit(server.complete, 8000, 1)
            assert_prefill_lasts(watcher)
            device.suspend()
            watcher.until_server(phase="stalled")
        finally:
            server.process.kill()


def test_a_prefill_on_another_machine_shows_though_it_began_before_we_came(serve, watch, models):
    """The tunnel hides the device, as another machine would."""
    with (
        rpc_device() as (_, address),
        Tunnel(int(address.partition(":")[2])) as far,
        ThreadPoolExecutor() as pool,
    ):
        server = serve("-m", models.dense, *LONG_BATCHES, "--rpc", f"127.0.0.1:{far.port}")
        try:
            pool.submit(server.complete, 8000, 1)
            assert_prefill_lasts(watch("--pid", server.pid, *STEADY))
        finally:
            server.process.kill()


def assert_prefill_lasts(watcher):
    watcher.until_server(phase="prefill")
    start = len(watcher.frames)
    watcher.pass_frames(5)  # longer than a server may be still before it is called stalled
    assert {frame["servers"][0]["phase"] for frame in watcher.frames[start:]} == {"prefill"}
