"""Debian's own kernel in an emulator: two NUMA nodes, swap, pure cgroup v2 and no network.

It sees the host's files read-only, and may write to one folder.
"""

import json
import os
import shlex
import subprocess
from pathlib import Path

from tests.support.llama_server import wait_for
from tests.support.programs import ROOT, SPILLTOP, llama, program
from tests.support.watcher import finding

NODE_MIB = 768
PATIENCE_S = 240  # emulation is about twenty times slower than the host
EMULATED_BUILD = 9222  # the default build is made for the host's CPU
# It may read the host's files wherever they lie, which gives it no right to perf.
AS_USER = shlex.split(
    "setpriv --reuid 65534 --regid 65534 --clear-groups"
    " --inh-caps +dac_read_search --ambient-caps +dac_read_search"
)


class Guest:
    def __init__(self, kernel, folder):
        self._folder = folder
        self._jobs = 0
        swap = folder / "swap"
        swap.touch()
        os.truncate(swap, 1 << 30)
        share = "local,security_model=none,multidevs=remap"
        command = [
            *("setpriv", "--pdeathsig", "KILL"),  # it ends with the tests, however they end
            *(program("qemu-system-x86_64"), "-nodefaults", "-no-reboot", "-display", "none"),
            *("-accel", "tcg", "-cpu", "Nehalem", "-nic", "none", "-m", 2 * NODE_MIB),
            *("-smp", "2,sockets=2", *_numa_node(0), *_numa_node(1)),
            *("-kernel", kernel / "vmlinuz", "-initrd", kernel / "initrd"),
            *("-append", f"console=ttyS0 quiet panic=-1 EXCHANGE={folder}"),
            *("-virtfs", f"{share},mount_tag=host,path=/,readonly=on"),
            *("-virtfs", f"{share},mount_tag=exchange,path={folder}"),
            *("-drive", f"file={swap},format=raw,if=virtio,cache=unsafe"),
            *("-serial", f"file:{folder}/console.log", "-serial", "stdio"),
        ]
        self._qemu = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        assert self._qemu.stdout.readline() == "ready\n", (folder / "console.log").read_text()
        self.run(f"cd {shlex.quote(str(ROOT))}; export HOME=/run/home TMPDIR=/run PATH=/usr/bin")

    def run(self, script):
        """One line for the guest's shell, as root. Gives its output."""
        print(f"{{ {script}; }} </dev/null 2>&1; echo status $?", file=self._qemu.stdin, flush=True)
        lines = []
        for line in self._qemu.stdout:
            if line.startswith("status "):
                assert line == "status 0\n", f"{script}: {''.join(lines)}"
                return "".join(lines).strip()
            lines.append(line)
        raise AssertionError((self._folder / "console.log").read_text())

    def start(self, *command, cgroup=""):
        """Gives its pid, and the file that takes its output."""
        self._jobs += 1
        log = self._folder / f"job-{self._jobs}.log"
        log.touch()
        script = f'echo $$ >/sys/fs/cgroup/{cgroup}/cgroup.procs; exec "$@"'
        words = shlex.join(["sh", "-c", script, "sh", *map(str, command)])
        return int(self.run(f"{words} >>{log} 2>&1 & echo $!")), log

    def kill(self, pid):
        self.run(f"kill -9 {pid}; wait {pid}; true")

    def cgroup(self, path, **settings):
        """`memory_max=1` writes memory.max."""
        folder = Path("/sys/fs/cgroup", path)
        self.run(f"mkdir -p {folder}; echo +memory +cpuset >{folder.parent}/cgroup.subtree_control")
        for name, value in settings.items():
            self.run(f"echo {value} >{folder}/{name.replace('_', '.')}")

    def serve(self, model, *flags, cgroup=""):
        """Starts an ordinary user's llama-server, and a client that keeps it decoding."""
        # A cached page counts against the group that first read it, and stays on its node.
        self.run(f"dd if={model} iflag=nocache count=0 status=none")
        server = [llama(build=EMULATED_BUILD), "-m", model, "-c", 2048, "-np", 1, "-t", 1]
        pid, _ = self.start(*AS_USER, *server, "--no-warmup", "--fit", "off", *flags, cgroup=cgroup)
        body = json.dumps({"prompt": [300], "n_predict": 2000, "ignore_eos": True})
        curl = f"{program('curl')} -s -o /dev/null 127.0.0.1:8080/completion -d '{body}'"
        self.start("sh", "-c", f"while kill -0 {pid}; do {curl}; sleep 1; done")
        return pid

    def close(self):
        self._qemu.kill()
        self._qemu.communicate()


class Monitor:
    """An ordinary user's `spilltop watch --json` in the guest."""

    def __init__(self, guest):
        self._guest = guest
        self._pid, self._log = guest.start(*AS_USER, *SPILLTOP, "watch", "--json")

    def until(self, condition, what):
        """What the condition gives for the newest Frame, once that is true."""
        try:
            return wait_for(lambda: (f := self._newest()) and condition(f), what, PATIENCE_S)
        except AssertionError as error:
            raise AssertionError(f"{error}\nthe last Frame: {self._newest()}") from None

    def until_decoding(self, pid):
        def decoding(frame):
            return next(
                (s for s in frame["servers"] if (s["pid"], s["phase"]) == (pid, "decode")), None
            )

        return self.until(decoding, "decode")

    def until_finding(self, finding_id, pid):
        def raised(frame):
            found = finding(frame, finding_id)
            return found and found["pid"] == pid and (found, frame)

        return self.until(raised, finding_id)

    def close(self):
        self._guest.kill(self._pid)

    def _newest(self):
        text = self._log.read_text()
        assert "Traceback" not in text, text[text.find("Traceback") :]
        lines = text.split("\n")[:-1]
        return json.loads(lines[-1]) if lines else None


def _numa_node(number):
    return (
        *("-object", f"memory-backend-ram,id=ram{number},size={NODE_MIB}M"),
        *("-numa", f"node,nodeid={number},cpus={number},memdev=ram{number}"),
    )
