"""Systems that offer less, imitated by hiding files in a mount namespace of the monitor's own."""

import sys
from pathlib import Path

import psutil

from tests.support.cgroups import child_cgroup, uncached_copy
from tests.support.load import until_thrashing, working
from tests.support.programs import program
from tests.support.users import require_namespaces
from tests.support.watcher import finding, source

# psutil has other sources on such a system. Here it gets a /proc that spilltop knows nothing of.
WITHOUT_PROC = """
import os, sys, psutil
os.unlink("/proc/stat")  # psutil needed it for its import
psutil.LINUX, psutil.PROCFS_PATH = False, sys.argv.pop(1)
from spilltop.cli import main
sys.exit(main())
"""


def after_mounting(*steps):
    require_namespaces("--mount")
    script = " && ".join([*steps, 'exec "$@"'])
    return [program("unshare"), "--mount", "sh", "-c", script, "sh"]


def test_without_psi_thrashing_is_judged_by_faults(serve, watch, models, tmp_path):
    with child_cgroup() as group:
        files = [file for folder in group.folders.values() for file in folder.glob("*.pressure")]
        files += Path("/proc").glob("pressure/*")
        no_psi = after_mounting(*(f"mount --bind /dev/null {file}" for file in files))
        model = uncached_copy(models.dense, tmp_path)
        server = serve("-m", model, "-t", 1, "-c", 1024, "-cram", 0, wrapper=group.wrapper)
        watcher = watch("--pid", server.pid, "--interval", 0.5, wrapper=no_psi)
        with working(server):
            watcher.until_server(phase="decode")
            watcher.pass_frames(4)
        assert "thrashing" not in watcher.warnings()
        frame = until_thrashing(server, watcher, group, model)
    assert (frame["pressure"], frame["servers"][0]["pressure"]) == ({}, {})
    assert source(frame, "pressure")["state"] == "missing"
    assert "major faults" in finding(frame, "thrashing")["evidence"][0]


def test_without_proc_it_gives_phase_and_speed_and_no_false_verdict(serve, watch, models, tmp_path):
    (elsewhere := tmp_path / "procfs").mkdir()
    no_proc = after_mounting(
        f"mount --rbind /proc {elsewhere}",
        "mount -t tmpfs tmpfs /sys",
        "mount -t tmpfs tmpfs /proc",
        f"ln -s {elsewhere}/stat /proc",
    )
    server = serve("-m", models.dense, "-t", 1, "-c", 1024, "-ngl", 99)
    command = ["env", "PATH=/nowhere", sys.executable, "-c", WITHOUT_PROC, elsewhere]  # no perf
    watcher = watch("--url", server.url, "--interval", 0.2, wrapper=no_proc, command=command)
    with working(server, predict=100):
        frame = watcher.until(
            lambda f: f["servers"] and f["servers"][0]["decode_tokens_per_s"], "a speed"
        )
        watcher.pass_frames(20)
    (seen,) = frame["servers"]
    assert (seen["pid"], seen["quant"], seen["cpu"]["major_faults_per_s"]) == (
        server.pid,
        "Q8_0",
        None,
    )
    assert seen["cpu"]["cpus_used"] > 0
    assert frame["host"]["ram_total_bytes"] == psutil.virtual_memory().total
    assert not watcher.warnings()
    assert [
        (s["name"], s["detail"]) for s in frame["sources"] if s["state"] in ("failed", "denied")
    ] == []
