"""Python frames from py-spy, which reports only when it ends, and so runs in short spells."""

import os
import re
import shlex
import shutil
import site
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

from spilltop.probes.profilers.tool import LONGEST_NAME, stopped
from spilltop.probes.readings.profile import HardwareCounters, Hit
from spilltop.probes.runtime.children import Child
from spilltop.probes.runtime.files import read_int
from spilltop.probes.runtime.privilege import belongs_to_another_user, is_root, rerun_as_root
from spilltop.probes.runtime.unavailable import Unavailable

SPELL_S = 2
OVERDUE_S = 20.0
RATE_HZ = 23
PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")

_NOBODY_MAY_TRACE = 3
# Only the innermost frame is read. The outermost is the command line, which may hold a key.
_INNERMOST = re.compile(
    r';([^;\s"]{1,500}) \(([^;\n]{1,4096}\.py|[\w.-]{1,255}|<[\w. ]{1,100}>)\) (\d{1,9})$',
    re.MULTILINE,
)


class PySpy:
    counters: HardwareCounters | None = None
    shortfall = ""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._program = find_py_spy()
        _check_access(pid)
        self._child: Child | None = None
        self._output = self._errors = ""
        self._start_spell()

    def collect(self) -> list[Hit]:
        if self._child is None:
            self._start_spell()
            return []
        running = self._child.running
        self._output += self._child.take_output()
        self._errors = (self._errors + self._child.take_errors())[:4096]
        if running:
            if time.monotonic() - self._started_at > OVERDUE_S:
                raise Unavailable("stale", "py-spy does not answer")
            return []
        if self._child.process.returncode != 0:
            remedy = shlex.join([self._program, "dump", "--nonblocking", "--pid", str(self._pid)])
            raise stopped("py-spy", self._errors, remedy)
        hits = parse_stacks(self._output, taken_at=self._started_at + SPELL_S / 2)
        self.rest()
        self._start_spell()
        return hits

    def rest(self) -> None:
        if self._child:
            self._child.stop()
            self._child = None

    close = rest

    def _start_spell(self) -> None:
        options = (
            "--nonblocking --nolineno --format raw --output /dev/stdout"
            f" --rate {RATE_HZ} --duration {SPELL_S} --pid {self._pid}"
        )
        if psutil.Process(self._pid).children():  # watching for them doubles py-spy's cost
            options += " --subprocesses"
        self._child = Child([self._program, "record", *options.split()], {"RUST_BACKTRACE": "0"})
        self._started_at = time.monotonic()
        self._output = self._errors = ""


def find_py_spy() -> str:
    """It is installed with us, in a folder that pipx and sudo leave out of PATH."""
    folders = [str(Path(sys.executable).parent), f"{site.getuserbase()}/bin"]
    if program := shutil.which("py-spy", path=os.pathsep.join([*folders, *os.get_exec_path()])):
        return program
    remedy = shlex.join([sys.executable, "-m", "pip", "install", "py-spy"])
    raise Unavailable("missing", "py-spy is not installed", remedy)


def parse_stacks(text: str, taken_at: float) -> list[Hit]:
    counts: Counter[tuple[str, str]] = Counter()
    for function, file, count in _INNERMOST.findall(text):
        counts[function[:LONGEST_NAME], file[-LONGEST_NAME:]] += int(count)
    return [Hit(round(taken_at, 2), *frame, count) for frame, count in counts.items()]


def explain_denial(pid: int) -> Unavailable:
    scope = read_int(PTRACE_SCOPE)
    if scope == _NOBODY_MAY_TRACE:
        remedy = "set kernel.yama.ptrace_scope=1 in /etc/sysctl.d, and reboot"
        return Unavailable("denied", f"kernel.yama.ptrace_scope is {scope}", remedy)
    if not is_root() and belongs_to_another_user(pid):
        return Unavailable("denied", "the process belongs to another user", rerun_as_root())
    if not is_root() and scope:
        return Unavailable("denied", f"kernel.yama.ptrace_scope is {scope}", rerun_as_root())
    remedy = "start the container with --cap-add SYS_PTRACE" if is_root() else rerun_as_root()
    return Unavailable("denied", "the kernel does not let py-spy read this process", remedy)


def _check_access(pid: int) -> None:
    """py-spy would report a denial as "No python processes found". This takes the same right."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except PermissionError:
        raise explain_denial(pid) from None
