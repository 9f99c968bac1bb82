"""Old builds of llama-server, and the ways in which people start it."""

import hashlib
import shutil
import socket
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.load import until_decoding
from tests.support.programs import llama
from tests.support.sysfs import write
from tests.support.truth import Truth
from tests.support.users import MONITOR_UID, as_user

SMALL = ("-t", 1, "-c", 1024)
FAST = ("--interval", 0.2)


def prefill_then_decode(truth):
    """Each long enough to settle, whatever the build's speed. Returns the decode."""
    tokens = 128
    while (timings := truth.complete(tokens, 1).timings)["prompt_ms"] < 2000 and tokens < 4000:
        tokens = min(round(tokens * min(2400 / timings["prompt_ms"], 3)), 4000)
    speed = truth.complete(8, 16).timings["predicted_per_second"]
    return truth.complete(8, min(round(4 * speed), 2000))


@pytest.mark.parametrize(
    ("build", "flags", "phase_source"),
    [(8224, [], "slots"), (5649, ["--slots"], "slots"), (5649, ["--metrics"], "metrics")],
)
def test_an_old_build_gives_the_right_phases_and_speed(
    serve, watch, models, build, flags, phase_source
):
    server = serve("-m", models.dense, "-t", 1, "-c", 4096, "-np", 1, *flags, build=build)
    watcher, truth = watch("--pid", server.pid, *FAST), Truth(server)
    watcher.until_server(phase="idle")
    answer = prefill_then_decode(truth)
    watcher.until_server(phase="idle")
    settled = truth.settled(watcher.frames)
    assert {phase for phase, _ in settled} >= {"prefill", "decode"}
    wrong = [(phase, seen["phase"]) for phase, seen in settled if phase != seen["phase"]]
    assert len(wrong) <= 0.1 * len(settled), wrong
    assert {seen["phase_source"] for phase, seen in settled if phase == "decode"} == {phase_source}
    error = truth.live_speed_error(answer, watcher.frames)
    print(f"wrong in {len(wrong)} of {len(settled)} frames; speed off by {error:+.1%}")
    assert abs(error) < 0.2  # on a busy host the true speed varies within the answer


@pytest.mark.parametrize("build", [5649, 9222, "current"])
def test_a_server_that_is_already_at_work_never_reads_as_idle_or_loading(
    serve, watch, models, build
):
    server = serve("-m", models.dense, "-t", 1, "-c", 4096, "-np", 1, "--slots", build=build)
    endless = {"prompt": "a", "n_predict": 4000, "ignore_eos": True, "stream": True}
    with server.client.stream("POST", "/completion", json=endless):
        watcher = watch("--pid", server.pid, *FAST)
        watcher.until_server(phase="decode")
        phases = [seen["phase"] for frame in watcher.frames for seen in frame["servers"]]
    assert not {"idle", "loading"} & set(phases), phases


def test_with_neither_slots_nor_metrics_no_phase_or_speed_is_made_up(serve, watch, models):
    server = serve("-m", models.dense, "-t", 1, "-c", 4096, build=5649)
    watcher, truth = watch("--pid", server.pid, *FAST), Truth(server)
    prefill_then_decode(truth)
    watcher.until_server(phase="idle")
    settled = [(phase, seen) for phase, seen in truth.settled(watcher.frames) if phase != "idle"]
    assert "idle" not in {seen["phase"] for _, seen in settled}
    assert all(seen["phase_inferred"] for _, seen in settled if seen["phase"] != "unknown")
    assert sum(seen["phase"] in (phase, "unknown") for phase, seen in settled) >= 0.8 * len(settled)
    assert not any(seen["decode_tokens_per_s"] for _, seen in settled)
    assert "start llama-server with --slots" in [s["remedy"] for s in watcher.frames[-1]["sources"]]


@pytest.mark.parametrize("by_another_user", [False, True])
def test_a_renamed_copy_is_found_and_its_wrappers_are_not(
    serve, watch, models, tmp_path, by_another_user
):
    monitor = as_user(MONITOR_UID) if by_another_user else ()
    built = Path(llama()).parent
    server = serve(
        *("-m", models.tiny, *SMALL),
        binary=shutil.copy(llama(), tmp_path / "inference"),
        env={"LD_LIBRARY_PATH": f"{built}:{built.parent}/lib"},
        wrapper=["timeout", "-k", 1, 120, "sh", "-c", '"$@"; exit', "sh"],
    )
    _, real = psutil.Process(server.pid).children(recursive=True)
    try:
        watcher = watch("--pid", server.pid, *FAST, wrapper=monitor)
        until_decoding(server, watcher, kind="llama.cpp", program="inference")
        assert [seen["pid"] for seen in watcher.frames[-1]["servers"]] == [real.pid]
    finally:
        real.kill()


def test_settings_and_a_prefix_come_from_the_environment(serve, watch, models):
    settings = {"MODEL": str(models.tiny), "THREADS": "1", "CTX_SIZE": "768", "API_PREFIX": "/llm"}
    server = serve(env={f"LLAMA_ARG_{name}": v for name, v in settings.items()}, wait=False)
    server.client.base_url = f"{server.url}/llm"
    watcher = watch("--pid", server.wait_until_ready().pid, *FAST)
    seen = until_decoding(server, watcher, phase_source="slots")
    assert (seen["flags"]["--ctx-size"], seen["model"]) == ("768", "tiny")


def test_a_unix_socket_is_reached_from_the_servers_own_directory(serve, watch, models, tmp_path):
    flags = ("-m", models.tiny, *SMALL, "--host", "llm.sock", "--api-prefix", "/a/b")
    server = serve(*flags, wrapper=["env", "-C", tmp_path], wait=False)
    transport = httpx.HTTPTransport(uds=f"/proc/{server.pid}/cwd/llm.sock")
    server.client = httpx.Client(base_url="http://localhost/a/b", transport=transport, timeout=60)
    watcher = watch("--pid", server.wait_until_ready().pid, *FAST)
    assert until_decoding(server, watcher, phase_source="slots")["address"] == "llm.sock"


def test_an_ipv6_url_leads_to_the_process(serve, watch, models):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError as error:
        pytest.skip(f"this machine has no IPv6 loopback: {error}")
    server = serve("-m", models.tiny, *SMALL, "--host", "::1", wait=False)
    url = server.client.base_url = f"http://[::1]:{server.port}"
    server.wait_until_ready()
    seen = until_decoding(server, watch("--url", url, *FAST), phase_source="slots")
    assert (seen["pid"], seen["address"]) == (server.pid, f"[::1]:{server.port}")


def test_a_model_given_by_its_repository_is_found_in_the_cache(serve, watch, models, tmp_path):
    repository, commit = tmp_path / "models--owner--tiny-GGUF", "c" * 40
    blob = repository / "blobs" / hashlib.sha256(models.tiny.read_bytes()).hexdigest()
    write(repository, {"refs/main": commit, f"snapshots/{commit}/README.md": "", blob: ""})
    shutil.copy(models.tiny, blob)
    (repository / "snapshots" / commit / "tiny-Q8_0.gguf").symlink_to(f"../../blobs/{blob.name}")
    flags = ("-hf", "owner/tiny-GGUF:Q8_0", "--offline", *SMALL)
    server = serve(*flags, env={"LLAMA_CACHE": str(tmp_path)})
    seen = until_decoding(server, watch("--pid", server.pid, *FAST))
    assert (seen["quant"], seen["placement"]["total_layers"]) == ("Q8_0", 5)
    assert seen["memory"]["model_resident_share"] == 1
