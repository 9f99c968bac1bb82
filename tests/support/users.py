"""Runs commands as ordinary users that have no account, and changes nothing outside them.

server = serve("-m", models.tiny, wrapper=as_user(SERVER_UID, models.tiny))
watcher = watch("--pid", server.pid, wrapper=as_user(MONITOR_UID))
"""

import os
import shlex
import stat
import subprocess
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest

from tests.support.programs import ROOT, TOOLS, llama, program

SERVER_UID, MONITOR_UID = 60101, 60102


def as_user(uid, *shared):
    """A wrapper that runs a command as `uid`, in `/`, under the pid that Popen reports.

    The user can reach Python, the checkout, the servers and each file or folder in `shared`, even
    beneath a private directory such as /root or `tmp_path`. In a mount namespace of the command's
    own, that directory is covered by an empty one, into which only those paths are bound.
    """
    require_namespaces("--mount")
    needed = [sys.base_prefix, sys.prefix, ROOT, TOOLS, Path(llama()).parents[1], *shared]
    steps = ["umask 022"]
    for private, paths in _behind_private_folders(needed).items():
        # The working directory keeps its hold on what the new mount covers.
        steps += [_line("cd", private), _line("mount -t tmpfs -o mode=755 tmpfs", private)]
        for path in paths:
            steps += [
                _line("mkdir -p", path.parent),
                _line("mkdir" if path.is_dir() else "touch", path),
                _line("mount --no-canonicalize --bind", f"./{path.relative_to(private)}", path),
            ]
    become = [program("setpriv"), f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
    script = " && ".join([*steps, "cd /", f'exec {shlex.join(become)} "$@"'])
    return [program("unshare"), "--mount", "sh", "-c", script, "sh"]


def home_of(uid, folder):
    """Makes a folder that only this user may enter. Pass it to `as_user` too."""
    require_namespaces("--mount")
    folder.mkdir(mode=0o700)
    os.chown(folder, uid, uid)
    return folder


def require_namespaces(*options):
    """Skips unless we are root, and `unshare` may take these options."""
    if refusal := _refusal(options):
        pytest.skip(refusal)


@cache
def _refusal(options):
    if os.geteuid() != 0:
        return "only root can make namespaces and become other users"
    trial = subprocess.run([program("unshare"), *options, "true"], capture_output=True, text=True)
    return trial.stderr.strip() if trial.returncode else None


def _behind_private_folders(paths):
    paths = {Path(path).resolve() for path in paths if Path(path).exists()}
    groups = defaultdict(list)
    for path in sorted(paths):
        private = [p for p in reversed(path.parents) if not p.stat().st_mode & stat.S_IXOTH]
        if private and not any(path.is_relative_to(bound) for bound in groups[private[0]]):
            groups[private[0]].append(path)
    return groups


def _line(command, *paths):
    return f"{command} {shlex.join(map(str, paths))}"
