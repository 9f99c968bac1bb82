import os
import subprocess
import sys
import threading

import psutil
import pytest

from spilltop.probes.runtime.children import Child, output_of
from tests.support.llama_server import wait_for

# It shrugs off SIGINT, and has a child of its own.
STUBBORN = ["sh", "-c", "trap '' INT; sleep 600 & echo $!; wait"]


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_stopping_a_child_ends_all_that_it_started_and_leaks_nothing():
    us = psutil.Process()
    descriptors, children = us.num_fds(), set(us.children())
    with Child(STUBBORN) as child:
        grandchild = int(wait_for(child.take_output, "its pid"))
    wait_for(lambda: gone(grandchild), "the grandchild to end", 5)
    assert us.num_fds() <= descriptors
    assert set(us.children()) <= children


def test_nothing_outlives_a_monitor_that_is_killed_outright():
    script = (
        "import time; from spilltop.probes.runtime.children import Child\n"
        f"child = Child({STUBBORN}); print(int(child.process.stdout.readline()), flush=True)\n"
        "time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as monitor:
        grandchild = int(monitor.stdout.readline())
        family = [process.pid for process in psutil.Process(monitor.pid).children(recursive=True)]
        monitor.kill()
    assert grandchild in family
    wait_for(lambda: all(map(gone, family)), "its children to end", 5)


def test_a_child_outlives_the_thread_that_started_it():
    children = []
    command = ["sh", "-c", "sleep 0.1; echo alive"]
    thread = threading.Thread(target=lambda: children.append(Child(command)))
    thread.start()
    thread.join()
    with children[0] as child:
        assert child.process.stdout.read() == b"alive\n"


def test_a_child_has_no_terminal_and_no_input():
    script = "import os, sys; print(os.getsid(0) == os.getpid(), repr(sys.stdin.read()))"
    assert output_of([sys.executable, "-Sc", script]) == "True ''\n"


def test_output_comes_in_whole_lines_of_valid_text():
    gate, opener = os.pipe()
    script = rf"printf 'a\377\nb'; read _ </dev/fd/{gate}; echo c"
    with Child(["sh", "-c", script], pass_fds=[gate]) as child:
        assert wait_for(child.take_output, "a line") == "a\ufffd\n"
        os.write(opener, b"\n")
        assert wait_for(child.take_output, "the next") == "bc\n"
    os.close(gate)
    os.close(opener)


def test_a_missing_program_is_an_error_that_names_it():
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        Child(["no-such-program"])


@pytest.mark.parametrize("command", [["no-such-program"], ["false"], ["sleep", "600"]])
def test_a_command_that_is_missing_fails_or_hangs_has_no_output(command):
    assert output_of(command, timeout_s=0.05) is None
