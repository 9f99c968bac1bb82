"""A real llama-cpp-python, a stand-in for vLLM, and a Python process that is no server."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support import vllm_stand_in
from tests.support.llama_server import free_port, wait_for
from tests.support.ollama import random_text
from tests.support.programs import TOOLS, missing
from tests.support.watcher import source

QUICK = ("--interval", "0.5")
BUSY_CHILD = """
import os
def churn():
    while True:
        sum(range(1000))
os.wait() if os.fork() else churn()
"""


def until_hotspot(watcher, is_wanted):
    def shows_it(frame):
        denied = source(frame, "py-spy")
        if denied and denied["state"] == "denied":
            pytest.skip(denied["detail"])
        return any(is_wanted(spot) for server in frame["servers"] for spot in server["hotspots"])

    return watcher.until(shows_it, "a Python hotspot")["servers"][0]


def test_llama_cpp_python_is_watched_without_a_single_request(spawn, watch, models):
    python, port = TOOLS / "llama-cpp-python" / "bin" / "python", free_port()
    if not python.exists():
        missing("llama-cpp-python")
    settings = ("--model", models.dense, "--n_threads", 1, "--n_threads_batch", 1, "--n_ctx", 4096)
    process, log = spawn(
        python, "-m", "llama_cpp.server", "--host", "127.0.0.1", "--port", port, *settings,
        "--api_key", "open-sesame",
    )  # fmt: skip
    watcher = watch("--pid", process.pid, *QUICK)
    watcher.until_server(kind="llama-cpp-python", phase="loading")
    server = watcher.until_server(phase="idle", address=f"127.0.0.1:{port}", model="dense")
    assert (server["context_tokens"], server["flags"]["--threads"]) == (4096, "1")
    assert (server["placement"]["gpu_layers"], server["placement"]["total_layers"]) == (0, 31)

    def seconds_for(prompt, reply):
        began = time.monotonic()
        answer = httpx.post(
            f"http://127.0.0.1:{port}/v1/completions",
            json={"prompt": random_text(prompt), "max_tokens": reply},
            headers={"Authorization": "Bearer open-sesame"},
            trust_env=False,
            timeout=120,
        )
        assert answer.json()["usage"]["completion_tokens"] == reply
        return time.monotonic() - began

    prompt = min(round(3 * 64 / seconds_for(64, 1)), 3000)
    reply = min(round(3 * 16 / seconds_for(1, 16)), 1000)
    watcher.until_server(phase="idle")
    start = len(watcher.frames)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(seconds_for, prompt, reply)
        until_hotspot(watcher, lambda spot: "llama_cpp" in spot["library"])
        answer.result()
    watcher.until_server(phase="idle")
    assert log.read_text(errors="replace").count('HTTP/1.1"') == 3  # this test's own
    assert "open-sesame" not in str(watcher.frames)
    if source(watcher.frames[-1], "perf")["state"] == "ok":
        phases = [seen["phase"] for frame in watcher.frames[start:] for seen in frame["servers"]]
        assert "decode" in phases[phases.index("prefill") :]


def test_vllm_is_polled_only_while_its_engine_works_and_the_engine_counts_as_part_of_it(
    spawn, watch, tmp_path
):
    launcher = f"import runpy; runpy.run_path({vllm_stand_in.__file__!r}, run_name='__main__')"
    (tmp_path / "vllm").write_text(launcher)
    port = free_port()
    process, log = spawn(sys.executable, tmp_path / "vllm", "serve", "Qwen3-8B", "--port", port)

    def work(phase):
        httpx.post(f"http://127.0.0.1:{port}/work/{phase}", trust_env=False)

    watcher = watch("--pid", process.pid, *QUICK)
    watcher.until_server(program="vllm", model="Qwen/Qwen3-8B", context_tokens=8192, phase="idle")
    watcher.pass_frames(2)
    assert log.read_text().split() == ["/version", "/v1/models"]

    work("prefill")
    watcher.until_server(phase="prefill", phase_source="metrics")
    work("decode")
    watcher.until_server(phase="decode")
    frame = watcher.until(lambda frame: frame["servers"][0]["decode_tokens_per_s"], "a speed")
    server = frame["servers"][0]
    assert server["recent_tokens_per_s"]["prefill"] == 500
    assert server["decode_tokens_per_s"] == pytest.approx(vllm_stand_in.TOKENS_PER_S, rel=0.2)
    assert (server["pid"], server["kv_used_share"]) == (process.pid, 0.25)
    assert server["cpu"]["cpus_used"] > 0.1
    until_hotspot(watcher, lambda spot: spot["symbol"] == "run_busy_loop")

    work("crowded")
    watcher.until_server(queued_requests=3, kv_used_share=0.99)
    watcher.until(lambda frame: frame["servers"][0]["preemptions_per_s"], "preemptions")
    watcher.until_finding("queueing")
    assert "stalled" not in {s["phase"] for frame in watcher.frames for s in frame["servers"]}

    work("prefill")
    (engine,) = psutil.Process(process.pid).children()
    os.kill(engine.pid, signal.SIGSTOP)
    watcher.until_server(phase="stalled")


def test_any_process_gets_the_hardware_view_with_its_workers_counted(spawn, watch, tmp_path):
    (tmp_path / "job.py").write_text(BUSY_CHILD)
    process, _ = spawn(sys.executable, tmp_path / "job.py")
    worker = wait_for(psutil.Process(process.pid).children, "the worker")[0]
    watcher = watch("--pid", process.pid, *QUICK)
    server = until_hotspot(watcher, lambda spot: spot["symbol"] == "churn")
    assert (server["kind"], server["pid"], server["phase"]) == ("process", process.pid, "unknown")
    assert server["cpu"]["threads"][0]["tid"] == worker.pid
    worker.suspend()
    watcher.until_server(phase="idle", phase_source="process")
