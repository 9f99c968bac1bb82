"""A real `spilltop watch --json`, and the Frames that it has printed."""

import json
import os
import subprocess
import tempfile
import threading
from itertools import groupby

from tests.support.llama_server import wait_for
from tests.support.programs import SPILLTOP


class Watcher:
    """`popen` goes to Popen: `user=`, for one."""

    def __init__(self, *options, env=None, wrapper=(), command=SPILLTOP, **popen):
        self.frames = []
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, [*wrapper, *command, "watch", "--json", *options])),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=os.environ | (env or {}),
            **popen,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def until(self, condition, what, timeout_s=40):
        """The first Frame from now on that meets the condition."""
        start = len(self.frames)

        def found():
            assert self.process.poll() is None, self._stderr()
            return next(filter(condition, self.frames[start:]), None)

        try:
            return wait_for(found, what, timeout_s)
        except AssertionError as error:
            story = "\n".join(_story(self.frames[start:]))
            raise AssertionError(f"{error}\n{story}\nthe last Frame: {self.frames[-1:]}") from None

    def until_server(self, timeout_s=40, **fields):
        """The first server from now on with these values, such as `phase="idle"`."""

        def matching(frame):
            return next((s for s in frame["servers"] if fields.items() <= s.items()), None)

        return matching(self.until(matching, f"a server with {fields}", timeout_s))

    def until_finding(self, finding_id, timeout_s=40):
        frame = self.until(lambda frame: finding(frame, finding_id), finding_id, timeout_s)
        return finding(frame, finding_id)

    def pass_frames(self, count):
        wanted = len(self.frames) + count
        return self.until(lambda _: len(self.frames) >= wanted, f"{count} Frames")

    def warnings(self):
        """The ids of every finding so far that was a warning or worse."""
        return {
            f["id"] for frame in self.frames for f in frame["findings"] if f["severity"] != "info"
        }

    def stop(self):
        self.process.terminate()
        self.process.wait(10)
        self._reader.join()
        with self._errors, self.process.stdout:
            assert "Traceback" not in self._stderr(), self._stderr()

    def _read(self):
        for line in self.process.stdout:
            if line.endswith(b"\n"):
                self.frames.append(json.loads(line))

    def _stderr(self):
        self._errors.seek(0)
        return self._errors.read()


def _story(frames):
    """A line for each run of Frames that look alike."""

    def outline(frame):
        servers = [f"{s['pid']} {s['phase']} by {s['phase_source']}" for s in frame["servers"]]
        return ", ".join([*servers, *(f["id"] for f in frame["findings"])])

    return (f"{len(list(run))} Frames: {text}" for text, run in groupby(frames, outline))


def finding(frame, finding_id):
    return next((f for f in frame["findings"] if f["id"] == finding_id), None)


def source(frame, name):
    return next((s for s in frame["sources"] if s["name"] == name), None)
