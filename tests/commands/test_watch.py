import fcntl
import subprocess

import pytest

from spilltop.history import list_runs
from spilltop.probes.saved.recording import RecordingError, read_recording
from tests.support.llama_server import wait_for
from tests.support.mock_server import IDLE_LLAMA, MockServer, pages, reset
from tests.support.programs import SPILLTOP
from tests.support.watcher import Watcher, source

QUICKLY = ("--interval", 0.1)


def samples_in(path):
    try:
        return sum(1 for _ in read_recording(path))
    except RecordingError:
        return 0


@pytest.mark.parametrize("options", [[], ["--no-history"]])
def test_it_waits_for_a_url_and_remembers_the_run_unless_told_not_to(history_file, options):
    with MockServer(reset) as mock:
        watcher = Watcher("--url", mock.url, "--api-key", "sesame", *QUICKLY, *options)
        try:
            waiting = watcher.pass_frames(3)
            assert "waiting for it" in source(waiting, "http")["detail"]
            mock.answer = pages(IDLE_LLAMA)
            watcher.until_server(model="mock", phase="idle")
        finally:
            watcher.stop()
    if options:
        assert not history_file.parent.exists()
    else:
        assert [run.model for run in list_runs()] == ["mock"]
        assert b"sesame" not in history_file.read_bytes()


@pytest.mark.parametrize("closed", [False, True], ids=["full", "closed"])
def test_it_goes_on_recording_when_nobody_reads_and_still_ends_when_told(tmp_path, closed):
    path = tmp_path / "run.jsonl.gz"
    with MockServer() as mock:
        command = [*SPILLTOP, "watch", "--json", "--url", mock.url, "--record", path, *QUICKLY]
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
            fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, 4096)  # a few Frames
            if closed:
                process.stdout.close()
            try:
                wait_for(lambda: samples_in(path) > 15, "the recording to grow")
                process.terminate()
                assert process.wait(30) == 143
            finally:
                process.kill()
