import os
import resource
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from spilltop.history import list_runs
from spilltop.history.store import Store, StoreError
from tests.support.past import past_run
from tests.support.programs import ROOT

WRITER = """
import sys
from spilltop.history.store import Store
from tests.support.past import past_run
name = sys.argv[1]
for number in range(int(sys.argv[2])):
    Store().write({f"{name} {number}": past_run(number), "both": past_run(findings=(name,))})
    print(flush=True)
"""


def writer(name, count):
    command = [sys.executable, "-c", WRITER, name, str(count)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE)


def execute(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)


def test_a_store_of_schema_1_is_read_and_added_to(history_file):
    """The file is of two real runs: the second had `-ub 2 -t 1` and more."""
    history_file.parent.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("schema-1.sqlite"), history_file)
    first, second = list_runs()
    assert (first.model, first.quant, first.id) == ("dense", "Q8_0", second.id)
    assert second.changed["--ubatch-size"] == (None, "2")
    assert first.prefill_tokens_per_s > second.prefill_tokens_per_s
    Store().write({"new": past_run()})
    assert len(list_runs()) == 3


def test_reading_makes_nothing_and_writing_makes_it_private(history_file):
    assert list_runs() == []
    assert not history_file.parent.exists()
    Store().write({"a'); DROP TABLE runs; --": (run := past_run(model="'\"; --"))})
    assert list(Store().read().values()) == [run]
    assert [path.stat().st_mode & 0o77 for path in (history_file, history_file.parent)] == [0, 0]


def test_several_writers_lose_nothing_and_share_a_run():
    for process in [writer(name, 5) for name in "abc"]:
        process.communicate()
        assert process.returncode == 0
    runs = Store().read()
    assert len(runs) == 16
    assert sorted(runs["both"].findings) == ["a", "b", "c"]


def test_a_writer_that_is_killed_leaves_all_that_it_wrote():
    with writer("a", 10**6) as process:
        for _ in range(5):
            process.stdout.readline()
        process.kill()
    assert {f"a {number}" for number in range(5)} <= Store().read().keys()


def scramble_a_page(path):
    with path.open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(b"\xff" * 4096)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text("my notes\n" * 99), "damaged"),
        (lambda path: os.truncate(path, path.stat().st_size // 2), "damaged"),
        (scramble_a_page, "damaged"),
        (lambda path: execute(path, "PRAGMA user_version = 2"), "newer spilltop"),
        (lambda path: execute(path, "PRAGMA application_id = 7"), "not spilltop's"),
    ],
)
def test_a_file_that_is_no_sound_store_of_ours_is_left_alone(history_file, spoil, cause):
    Store().write({str(number): past_run(number) for number in range(99)})
    spoil(history_file)
    before = history_file.read_bytes()
    for use in (Store().read, lambda: Store().write({"new": past_run()})):
        with pytest.raises(StoreError, match=cause):
            use()
    assert history_file.read_bytes() == before
    assert list(history_file.parent.iterdir()) == [history_file]


def test_a_row_that_makes_no_sense_hides_no_other(history_file):
    Store().write({"good": past_run(), "bad": past_run(1)})
    execute(history_file, "UPDATE runs SET summary = x'ff00' WHERE key = 'bad'")
    assert list(Store().read()) == ["good"]


def test_a_disk_with_no_room_costs_only_the_new_runs(history_file):
    store = Store()
    store.write({"old": past_run()})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * history_file.stat().st_size, limits[1]))
    try:
        with pytest.raises(StoreError, match="cannot write"):
            store.write({str(number): past_run(number) for number in range(200)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    store.write({"later": past_run(1)})
    assert store.read().keys() == {"old", "later"}


def test_it_is_bounded_and_old_runs_that_timed_nothing_go_first(history_file):
    flags = {"--override-tensor": "x" * 40_000}
    store = Store()
    store.write({"timed": past_run(0)})
    store.write({str(n): past_run(1000 * n, flags=flags, speed=None) for n in range(1, 300)})
    assert history_file.stat().st_size < 5 << 20
    assert {"timed", "299"} <= store.read().keys()
    assert "1" not in store.read()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_root_reads_a_users_history_and_leaves_nothing_in_their_home(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    os.chown(tmp_path, 60101, 60101)
    with pytest.raises(StoreError, match="another user's"):
        Store().write({"a": past_run()})
    assert list(tmp_path.iterdir()) == []

    os.chown(tmp_path, 0, 0)
    Store().write({"a": past_run()})
    for path in (tmp_path, *tmp_path.rglob("*")):
        os.chown(path, 60101, 60101)
    with pytest.raises(StoreError, match="another user's"):
        Store().write({"a": replace(past_run(), model="changed")})
    assert [run.model for run in list_runs()] == ["m"]
    assert {path.stat().st_uid for path in tmp_path.rglob("*")} == {60101}
