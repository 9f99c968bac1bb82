"""A fixture that starts commands, and ends each with all its children when the test does."""

import os
import signal
import subprocess

import pytest


@pytest.fixture
def spawn(tmp_path):
    """Gives the process, and the file that its output goes to."""
    processes = []

    def start(*command, **popen):
        log = tmp_path / f"spawned-{len(processes)}.log"
        with log.open("ab") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            arguments = list(map(str, command))
            processes.append(subprocess.Popen(arguments, start_new_session=True, **streams | popen))
        return processes[-1], log

    yield start
    for process in processes:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
