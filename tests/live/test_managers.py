"""Several servers beneath one process: a real router, a stand-in for llama-swap, and a shell."""

import os
import shlex
import subprocess

import httpx

from tests.support.llama_server import free_port, random_prompt
from tests.support.load import repeating
from tests.support.programs import llama, program

QUICK = ("--interval", "0.5")


def server_line(model, port):
    return shlex.join([llama(), "-m", str(model), "--port", str(port), "-t", "1", "-c", "512"])


def complete(url, predict, **fields):
    body = {"prompt": random_prompt(8), "n_predict": predict, "ignore_eos": True, **fields}
    httpx.post(f"{url}/completion", json=body, trust_env=False, timeout=120).raise_for_status()


def phases(frame):
    return {server["model"]: server["phase"] for server in frame["servers"]}


def test_a_routers_children_are_watched_directly_and_nothing_is_loaded_by_watching(
    spawn, watch, models, tmp_path
):
    (folder := tmp_path / "models").mkdir()
    for model in (models.tiny, models.dense):
        (folder / model.name).symlink_to(model)
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    settings = ("--models-dir", folder, "--models-max", 1, "-t", 1, "-c", 512)
    router, _ = spawn(llama(), "--port", port, *settings, env=os.environ | {"HOME": str(tmp_path)})

    def loaded():
        rows = httpx.get(f"{url}/models", trust_env=False).json()["data"]
        return [row["id"] for row in rows if row["status"]["value"] != "unloaded"]

    watcher = watch("--pid", router.pid, *QUICK)
    watcher.until_server(pid=router.pid, phase="sleeping", model=None)
    watcher.pass_frames(2)
    assert loaded() == []

    with repeating(lambda: complete(url, 100, model="dense")):
        child = watcher.until_server(model="dense", phase="decode", phase_source="slots")
    assert child["pid"] != router.pid
    for name in ("tiny", "dense", "tiny"):
        complete(url, 1, model=name)
        watcher.until(lambda frame, name=name: phases(frame) == {name: "idle"}, f"{name} alone")
    assert watcher.until_finding("reload-churn")["title"].endswith("push each other out")

    httpx.post(f"{url}/models/unload", json={"model": "tiny"}, trust_env=False).raise_for_status()
    watcher.until_server(pid=router.pid, phase="sleeping")
    assert loaded() == []


def test_llama_swap_shows_as_empty_until_it_starts_a_server(spawn, watch, models, tmp_path):
    (tmp_path / "llama-swap").symlink_to(program("sh"))
    script = f"read line; {server_line(models.tiny, free_port())}; read line"
    manager, _ = spawn(tmp_path / "llama-swap", "-c", script, stdin=subprocess.PIPE)
    watcher = watch("--pid", manager.pid, *QUICK)
    watcher.until_server(pid=manager.pid, program="llama-swap", phase="sleeping")
    manager.stdin.close()
    watcher.until(lambda frame: phases(frame) == {"tiny": "idle"}, "the child alone")


def test_two_servers_under_one_parent_each_have_their_own_phase(spawn, watch, models):
    port = free_port()
    script = f"{server_line(models.dense, port)} & {server_line(models.tiny, free_port())} & wait"
    parent, _ = spawn("sh", "-c", script)
    watcher = watch("--pid", parent.pid, *QUICK)
    watcher.until(lambda frame: phases(frame) == {"dense": "idle", "tiny": "idle"}, "both")
    with repeating(lambda: complete(f"http://127.0.0.1:{port}", 100)):
        watcher.until(lambda frame: phases(frame) == {"dense": "decode", "tiny": "idle"}, "one")
