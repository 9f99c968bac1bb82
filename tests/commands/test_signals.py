"""A signal's exception can arrive between any two steps of the main thread."""

import argparse
import sys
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


def test_an_item_is_made_only_when_it_is_wanted():
    source = iter(range(5))
    relayed = on_own_thread(source)
    assert [next(relayed), next(relayed), next(source), *relayed] == [0, 1, 2, 3, 4]


def test_a_failure_reaches_the_reader():
    with pytest.raises(ZeroDivisionError):
        list(on_own_thread(1 / n for n in (1, 0)))
