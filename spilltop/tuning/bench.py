"""Finds the user's llama-bench, and runs it on one candidate at a time."""

import os
import re
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from spilltop.diagnosis.advice.llama_flags import Flags, arguments
from spilltop.diagnosis.advice.old_builds import experts_on_cpu
from spilltop.diagnosis.text import MIB, plain
from spilltop.errors import UsageError
from spilltop.probes.runtime.children import Child, output_of
from spilltop.tuning.choice import Candidate, Trial, Workload

REPETITIONS = 3
MOST_DECODED_TOKENS = 32  # decode is steady, so a longer reply would only take longer to measure
START_TIMEOUT_S = 30.0  # even --help starts the GPU driver

_KEPT_LOG_CHARACTERS = 1 << 16
_DEVICE = re.compile(r"^ +[\w\[\].:]{1,80}: (.{1,200}) \((\d{1,9}) MiB, (\d{1,9}) MiB free\)", re.M)
_STAGE = re.compile(r"^llama-bench: benchmark \d+/\d+: (.{1,40})$", re.M)
_ERROR = re.compile(r"\berror\b|\bfailed\b|GGML_ASSERT", re.I)
_OUT_OF_MEMORY = re.compile(
    r"out of (device )?memory|OutOf(Device|Host)Memory|(failed|unable) to allocate|bad_alloc"
    r"|ALLOC_FAILED|insufficient memory|cannot allocate memory",
    re.I,
)


class _Result(Struct):
    n_prompt: int
    samples_ts: Annotated[
        tuple[Annotated[float, Meta(ge=1e-6, le=1e9)], ...],
        Meta(min_length=REPETITIONS, max_length=REPETITIONS),
    ]


class Bench:
    def __init__(self, given: str | None) -> None:
        self.program = _find(given)
        is_whole = Path(self.program).name == "llama"  # the one program that holds them all
        self._bench = [self.program, "bench"] if is_whole else [self.program]
        self._help = output_of([*self._bench, "--help"], START_TIMEOUT_S) or ""
        if "jsonl" not in self._help or "--progress" not in self._help:
            raise UsageError(
                f"{self.program} does not run, or is not a llama-bench of 2025 or later"
            )
        self._server = (
            [self.program, "serve"] if is_whole else _server_in(Path(self.program).parent)
        )

    def devices(self) -> list[tuple[str, int]] | None:
        """The name and free bytes of each GPU that this build can use. None if it cannot say."""
        command = self._bench if "--list-devices" in self._help else self._server
        listing = output_of([*command, "--list-devices"], START_TIMEOUT_S) if command else None
        return None if listing is None else parse_devices(listing)

    def server_command(self, model: str, flags: Flags) -> list[str]:
        """For the llama-server of the same build, in the flags that it knows."""
        flags = dict(flags)
        known = output_of([*self._server, "--help"], START_TIMEOUT_S) if self._server else None
        if known and "--n-cpu-moe" not in known and "--n-cpu-moe" in flags:
            flags["--override-tensor"] = experts_on_cpu(int(flags.pop("--n-cpu-moe")))
        is_switch = known and not re.search(r"--flash-attn +\[?on", known)
        if is_switch and flags.pop("--flash-attn") == "on":
            flags["--flash-attn"] = ""
        return [*server_program(self._server), "-m", model, *arguments(flags)]

    def run(
        self,
        model: str,
        candidate: Candidate,
        workload: Workload,
        deadline: float,
        show: Callable[[str], None],
    ) -> Trial | None:
        """None if the deadline came first. `show` is told what the benchmark is doing."""
        output, log, stage = "", "", "loading"
        with Child([*self._bench, *self._arguments(model, candidate, workload)]) as child:
            while True:
                running = child.running
                output = (output + child.take_output())[-_KEPT_LOG_CHARACTERS:]
                log = (log + child.take_errors())[-_KEPT_LOG_CHARACTERS:]
                if not running:
                    return parse_trial(candidate, output, log, child.process.returncode)
                if time.monotonic() >= deadline:
                    return None
                stage = [stage, *_STAGE.findall(log)][-1].replace("starting", "loading")
                show(stage)
                # Few wake-ups: the benchmark may be using every core.
                time.sleep(0.2)

    def _arguments(self, model: str, candidate: Candidate, workload: Workload) -> Iterator[str]:
        settings = candidate.settings
        options: dict[str, object] = {
            "-m": model,
            "-o": "jsonl",
            "-r": REPETITIONS,
            "-p": workload.prompt_tokens,
            "-n": min(workload.reply_tokens, MOST_DECODED_TOKENS),
            "-b": settings.batch,
            "-ub": settings.ubatch,
            "-ngl": settings.gpu_layers,
            "-t": candidate.threads,
            "-fa": int(settings.flash_attention),
            "-ctk": settings.cache_type_k,
            "-ctv": settings.cache_type_v,
        }
        if "--mmap" in self._help:  # some builds default to 0, unlike their server
            options["-mmp"] = 1
        if settings.tensor_split:
            options["-ts"] = "/".join(f"{share:g}" for share in settings.tensor_split)
        if settings.n_cpu_moe and "--n-cpu-moe" in self._help:
            options["-ncmoe"] = settings.n_cpu_moe
        elif settings.n_cpu_moe:
            options["-ot"] = experts_on_cpu(settings.n_cpu_moe)
        for name, value in options.items():
            yield from (name, str(value))
        yield from ("--progress", "--verbose")  # only a verbose run says why it failed


def parse_devices(listing: str) -> list[tuple[str, int]]:
    """BLAS is listed too, as a device with no memory."""
    found = _DEVICE.findall(listing)
    return [(plain(name), int(free) * MIB) for name, total, free in found if int(total)]


def parse_trial(candidate: Candidate, output: str, log: str, exit_code: int) -> Trial:
    speeds = {}
    for line in output.splitlines():
        try:
            result = msgspec.json.decode(line, type=_Result)
        except (msgspec.DecodeError, RecursionError):
            continue  # some back ends print to stdout too
        speeds["prefill" if result.n_prompt else "decode"] = result.samples_ts
    if len(speeds) == 2:
        return Trial(candidate, speeds["prefill"], speeds["decode"])
    if exit_code == -signal.SIGKILL:
        return Trial(candidate, failure="killed, most likely for want of RAM")
    errors = [line for line in log.splitlines() if _ERROR.search(line) and "warning" not in line]
    if _OUT_OF_MEMORY.search(log):
        return Trial(candidate, failure="out of memory", out_of_memory=True)
    ending = f"signal {-exit_code}" if exit_code < 0 else f"exit code {exit_code}"
    return Trial(candidate, failure=plain(errors[0][:200]) if errors else f"no result, {ending}")


def server_program(found: list[str] | None = None) -> list[str]:
    """The words that start that server, or else the one on PATH: llama-server, or `llama serve`."""
    path, *subcommand = found or _server_in(None) or ["llama-server"]
    on_path = shutil.which(name := Path(path).name)
    return [name if on_path and Path(on_path).samefile(path) else path, *subcommand]


def _server_in(folder: Path | None) -> list[str] | None:
    if server := shutil.which("llama-server", path=folder):
        return [server]
    return [whole, "serve"] if (whole := shutil.which("llama", path=folder)) else None


def _find(given: str | None) -> str:
    if given:
        found = shutil.which(given) or _bench_in(given)
        if not found:
            raise UsageError(f"--llama-bench: {given} is not a program, nor a folder that has one")
        return str(Path(found).absolute())
    server = shutil.which("llama-server")
    beside_server = [str(Path(server).resolve().parent)] if server else []
    found = _bench_in(os.pathsep.join(os.get_exec_path() + beside_server))
    if not found:
        raise UsageError("llama-bench is not on PATH, nor beside llama-server: pass --llama-bench")
    return found


def _bench_in(folders: str) -> str | None:
    return shutil.which("llama-bench", path=folders) or shutil.which("llama", path=folders)
