"""Child processes that cannot outlive the monitor, even when it is killed outright."""

import errno
import os
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, cast

from spilltop.probes.runtime.files import read_counters
from spilltop.probes.system.process import read_cpu_s

GRACE_S = 0.5
"""From SIGINT, on which perf removes its temporary files, to SIGKILL."""

_CHUNK_BYTES = 1 << 16
_MOST_CHUNKS = 16

# A guard waits on a pipe that the kernel closes when we die. PR_SET_PDEATHSIG would not do: it
# follows the spawning thread, misses grandchildren, and is lost on a perf with file capabilities.
_GUARD = f"""
read group && read _
kill -INT -"$group" && kill -CONT -"$group" && sleep {GRACE_S} && kill -KILL -"$group"
"""
# The child names itself to the guard, so that it never runs unguarded.
_LAUNCHER = 'echo $$ >&0 && exec "$@" </dev/null'


class Child:
    """A command in a session of its own, with no terminal, no input, and its output on pipes.

    Read `process` as any Popen, or poll `take_output` and `take_errors`. Always end with `stop`.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """`environment` adds to our own. Raises OSError if the command cannot be started."""
        if shutil.which(command[0]) is None:
            raise FileNotFoundError(errno.ENOENT, "no such program", command[0])
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            self.process = subprocess.Popen(
                ["/bin/sh", "-c", _LAUNCHER, "sh", *command],
                stdin=self._guard.stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**os.environ, **(environment or {})},
                pass_fds=pass_fds,
                start_new_session=True,
                # SIGPIPE stays ignored, or our death would cut the child's tidying short.
                restore_signals=False,
            )
        except OSError:
            self._dismiss_guard()
            raise
        self.output = cast(IO[bytes], self.process.stdout)
        self._errors = cast(IO[bytes], self.process.stderr)
        self._unfinished_line = b""
        self._taken_cpu_s = 0.0

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def take_output(self) -> str:
        """The whole lines written since the last call, up to 1 MiB. Never waits."""
        lines, newline, rest = (self._unfinished_line + _take(self.output)).rpartition(b"\n")
        self._unfinished_line = rest[:_CHUNK_BYTES]
        return (lines + newline).decode(errors="replace")

    def take_errors(self) -> str:
        return _take(self._errors).decode(errors="replace")

    def take_cpu_s(self) -> float:
        """What it has spent since the last call. Ask before `running`, which forgets the dead."""
        cpu_s = read_cpu_s(self.process.pid) if self.process.returncode is None else None
        before, self._taken_cpu_s = self._taken_cpu_s, cpu_s or self._taken_cpu_s
        return self._taken_cpu_s - before

    def resident_bytes(self) -> int:
        return read_counters(f"/proc/{self.process.pid}/status", "VmRSS").get("VmRSS", 0)

    def signal(self, number: signal.Signals) -> None:
        """Signal the command and all that it has started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def stop(self) -> None:
        if self._guard.returncode is not None:
            return
        self.output.close()  # a child that is blocked on a full pipe cannot tidy up
        self._errors.close()
        for ending in (signal.SIGINT, signal.SIGKILL):
            self.signal(ending)
            self.signal(signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(GRACE_S)
        self._dismiss_guard()

    def _dismiss_guard(self) -> None:
        self._guard.kill()
        self._guard.communicate()


def output_of(command: Sequence[str], timeout_s: float = 5.0) -> str | None:
    """What a short command prints. None if it is missing, fails or hangs."""
    with suppress(OSError, subprocess.TimeoutExpired), Child(command) as child:
        output, _ = child.process.communicate(timeout=timeout_s)
        if child.process.returncode == 0:
            return output.decode(errors="replace")
    return None


def _take(pipe: IO[bytes]) -> bytes:
    os.set_blocking(pipe.fileno(), False)
    chunks: list[bytes] = []
    with suppress(BlockingIOError):
        while len(chunks) < _MOST_CHUNKS and (chunk := os.read(pipe.fileno(), _CHUNK_BYTES)):
            chunks.append(chunk)
    return b"".join(chunks)
