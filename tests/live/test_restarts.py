"""A real server, restarted with the advised flags on another port."""

import json
import os
import subprocess

from tests.support.load import working
from tests.support.programs import SPILLTOP

ON_ONE_CPU = ["taskset", "-c", max(os.sched_getaffinity(0))]
FINDING = "threads-oversubscribed"


def test_it_keeps_its_id_is_compared_and_is_not_blamed_for_the_old_run(
    serve, watch, models, tmp_path
):
    model = tmp_path / "not-its-name-Q8_0.gguf"  # so the first Frames call it something else
    model.symlink_to(models.dense)
    flags, recording = ["-m", model, "-c", 2048, "-t", 6], tmp_path / "run.jsonl.gz"
    old = serve(*flags, wrapper=ON_ONE_CPU)
    watcher = watch("--pid", os.getpid(), "--record", recording)
    with working(old, predict=16):
        found = watcher.until_finding(FINDING)
        watcher.until(lambda frame: of(old, frame)["recent_tokens_per_s"].get("decode"), "a speed")
    old.stop()

    new = serve(*flags, *found["fix_flags"], wrapper=ON_ONE_CPU)
    assert new.port != old.port
    watcher.until_server(pid=new.pid, phase="idle")
    with working(new):
        frame = watcher.until(
            lambda frame: (
                FINDING in of(new, frame)["verdict"]["checked"]
                and of(new, frame)["recent_tokens_per_s"].get("decode")
            ),
            "the new run to be judged",
        )
    comparison = of(new, frame)["comparison"]
    assert comparison["changed_flags"] == {"--threads": ["6", "1"], "--threads-batch": [None, "1"]}
    assert all(comparison["decode_tokens_per_s"].values())
    assert len(ids(watcher.frames, old, new)) == 1

    def replay(form):
        return subprocess.check_output([*SPILLTOP, "replay", recording, form], text=True)

    watcher.process.terminate()
    watcher.process.wait()
    replayed = [json.loads(line) for line in replay("--json").splitlines()]
    assert ids(replayed, old, new) == ids(watcher.frames, old, new)
    report = replay("--markdown")
    assert "Since the restart" in report
    assert f"`{FINDING}`" not in report


def of(server, frame):
    return next(each for each in frame["servers"] if each["pid"] == server.pid)


def ids(frames, *servers):
    pids = [server.pid for server in servers]
    return {each["id"] for frame in frames for each in frame["servers"] if each["pid"] in pids}
