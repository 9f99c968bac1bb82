"""A signal's exception can arrive between any two steps of the main thread."""

import argparse
import sys
import threading
from pathlib import Path

import pytest

from spilltop import observe
from spilltop.relay import on_own_thread


def test_the_main_thread_runs_no_probe_and_takes_no_lock_while_it_observes(spawn):
    process, _ = spawn("sleep", 60)
    parser = argparse.ArgumentParser()
    observe.add_arguments(parser)
    entered = set()
    with observe.observe(parser.parse_args([f"--pid={process.pid}", "--interval=0.1"])) as observer:
        frames = observer.frames()
        next(frames)
        sys.setprofile(lambda frame, *_: entered.add(Path(frame.f_code.co_filename)))
        try:
            last = [next(frames) for _ in range(3)][-1]
        finally:
            sys.setprofile(None)
    assert [server.pid for server in last.servers] == [process.pid]
    assert not [path for path in entered if "probes" in path.parts or path.name == "threading.py"]


def test_items_are_made_behind_a_reader_that_lags_and_only_the_latest_wait_for_it():
    taken, all_made = threading.Event(), threading.Event()

    def source():
        yield 0
        taken.wait()
        yield from range(1, 1000)
        all_made.set()

    relayed = on_own_thread(source())
    assert next(relayed) == 0
    taken.set()
    assert all_made.wait(30)
    assert list(relayed) == list(range(940, 1000))


def test_a_failure_reaches_the_reader():
    with pytest.raises(ZeroDivisionError):
        list(on_own_thread(1 / n for n in (1, 0)))
