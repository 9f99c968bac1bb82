"""A throw-away cgroup beneath our own, on v1, v2 or both.

with child_cgroup(memory_bytes=1 << 30) as group:
    server = serve("-m", uncached_copy(models.dense, tmp_path), wrapper=group.wrapper)
    group.limit_memory(group.anonymous_bytes() + models.dense.stat().st_size // 2)
"""

import os
import shlex
import shutil
import signal
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from spilltop.probes.runtime.files import read_counters, read_text
from spilltop.probes.system.cgroup import UNIFIED, parse_membership
from tests.support.llama_server import wait_for

PERIOD_US = 100_000


class ChildCgroup:
    def __init__(self, folders):
        self.folders = folders
        joins = (f"echo $$ > {shlex.quote(f'{f}/cgroup.procs')}" for f in folders.values())
        self.wrapper = ["sh", "-c", " && ".join([*joins, 'exec "$@"']), "sh"]
        """Runs a command inside the group, under the pid that Popen reports."""

    def limit_memory(self, limit_bytes):
        """None lifts the limit. The group never swaps."""
        if "memory" in self.folders:
            self._write("memory", "memory.swappiness", 0)
            self._write("memory", "memory.limit_in_bytes", limit_bytes or -1)
        else:
            with suppress(OSError):  # a kernel without swap accounting
                (self.folders[UNIFIED] / "memory.swap.max").write_text("0")
            self._write("memory", "memory.max", limit_bytes or "max")

    def limit_cpu(self, cpus):
        """None lifts the quota."""
        quota_us = cpus and round(cpus * PERIOD_US)
        if "cpu" in self.folders:
            self._write("cpu", "cpu.cfs_period_us", PERIOD_US)
            self._write("cpu", "cpu.cfs_quota_us", quota_us or -1)
        else:
            self._write("cpu", "cpu.max", f"{quota_us or 'max'} {PERIOD_US}")

    def anonymous_bytes(self):
        """What its processes hold that cannot be evicted."""
        name = "rss" if "memory" in self.folders else "anon"
        return read_counters(self._file("memory", "memory.stat"), name)[name]

    def _write(self, controller, name, value):
        self._file(controller, name).write_text(str(value))

    def _file(self, controller, name):
        folder = self.folders.get(controller) or self.folders.get(UNIFIED)
        if not (folder and (folder / name).exists()):
            pytest.skip(f"our cgroup does not hand the {controller} controller to its children")
        return folder / name


@contextmanager
def child_cgroup(memory_bytes=None, cpus=None):
    """Whatever still runs in the group at the end is killed."""
    name = f"spilltop-test-{uuid.uuid4().hex[:8]}"
    folders = {controller: own / name for controller, own in _own_folders().items()}
    if not folders:
        pytest.skip("no cgroup file system is mounted")
    with ExitStack() as cleanup:
        for folder in folders.values():
            try:
                folder.mkdir()
            except OSError as error:
                pytest.skip(f"may not make a cgroup in {folder.parent}: {error.strerror}")
            cleanup.callback(wait_for, lambda f=folder: _remove(f), f"{folder} to empty")
        group = ChildCgroup(folders)
        if memory_bytes:
            group.limit_memory(memory_bytes)
        if cpus:
            group.limit_cpu(cpus)
        yield group


def uncached_copy(model, folder):
    """A cached page counts against the group that first read it, so a limit needs a cold file."""
    copy = Path(shutil.copy(model, folder))
    with copy.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return copy


def _own_folders():
    paths = parse_membership(read_text("/proc/self/cgroup"))
    folders = {}
    for mount in psutil.disk_partitions(all=True):
        offered = {"cgroup": mount.opts.split(","), "cgroup2": [UNIFIED]}.get(mount.fstype, [])
        for controller in {"memory", "cpu", UNIFIED}.intersection(offered, paths):
            own = Path(mount.mountpoint + paths[controller])
            # Docker on v1 mounts a container's own group, yet reports its whole path.
            folders[controller] = own if own.is_dir() else Path(mount.mountpoint)
    return folders


def _remove(folder):
    for pid in read_text(folder / "cgroup.procs").split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    with suppress(OSError):  # busy until the last of them has gone
        folder.rmdir()
    return not folder.exists()
