"""Lists what scripts and dashboards can rely on, one fact a line.

The list of a release comes from its own code. In a checkout of it, run:

    PYTHONPATH=. python PATH/TO/interface.py >interface.txt
"""

import io
import json
import re
import signal
import subprocess
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from msgspec import inspect

from spilltop.cli import COMMANDS, main
from spilltop.commands.export import FrameCollector
from spilltop.diagnosis.frame import Frame
from spilltop.probes.readings.sample import Sample
from tests.support import blueprints
from tests.support.full_frame import full_frame
from tests.support.mock_server import MockServer
from tests.support.models import write_hollow
from tests.support.programs import SPILLTOP

JSON_TYPES = {
    inspect.BoolType: "boolean",
    inspect.FloatType: "number",
    inspect.IntType: "number",
    inspect.StrType: "string",
    inspect.LiteralType: "string",
}
FREE_LABELS = {"backend", "driver", "name", "quant", "server", "vendor", "version"}
"""Their values come from outside. Those of the other labels are ours, and queries name them."""
COMMAND_LINES = (
    "--help",
    "--version",
    "--no-such-flag",
    "no-such-command",
    "demo",
    "demo --json --speed 2 --ignore thrashing,queueing --ignore slow-build",
    "demo --markdown",
    "demo --json --markdown",
    "replay /no/such/file",
    "check --pid 999999999",
    "check --url {idle} --for 0.3 --interval 0.1 --api-key secret",
    "check --url {idle} --for 0.3 --interval 0.1 --json",
    "check --url {idle} --for 0.3 --interval 0.1 --markdown",
    "export --listen nonsense",
    "fit {model} --vram 24GiB,12GB -c 8192 -np 2 -ngl all -ts 2,1 -ctk q8_0 -ctv q8_0 -fa",
    "fit {model} --vram 512MiB -b 1024 -ub 256 -fa off -kvu -nkvo --swa-full",
    "fit {model} --vram 0 -ncmoe 2 -cmoe",
    "fit {model} --vram lots",
    "tune {model} --budget 90s --llama-bench /no/such/file",
)


def spilltop(*arguments):
    """The exit code, and all that it printed."""
    with redirect_stdout(io.StringIO()) as said, redirect_stderr(said), patch("signal.signal"):
        try:
            return main(list(map(str, arguments))), said.getvalue()
        except SystemExit as ending:
            return ending.code, said.getvalue()


def flags():
    for command in ([], *([name] for name in COMMANDS)):
        _, text = spilltop(*command, "--help")
        for spellings in re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE):
            spellings = spellings.split(", ")
            _, _, value = spellings[-1].partition(" ")
            takes = ["[VALUE]" if value.startswith("[") else "VALUE"] if value else []
            for spelling in spellings:
                yield " ".join(["spilltop", *command, spelling.split()[0], *takes])


def exit_codes():
    with tempfile.TemporaryDirectory() as folder, MockServer() as idle:
        model = write_hollow(Path(folder, "model.gguf"), blueprints.MOE)
        for line in COMMAND_LINES:
            words = (word.format(model=model, idle=idle.url) for word in line.split())
            yield f"{spilltop(*words)[0]} from {line}"
        for ending in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            yield f"{_exit_code_after(ending, idle.url)} from watch on {ending.name}"


def _exit_code_after(ending, url):
    with subprocess.Popen(
        [*SPILLTOP, "watch", "--url", url],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(ending, signal.SIG_DFL),  # a background job ignores some
    ) as watch:
        watch.stdout.readline()
        watch.send_signal(ending)
        return watch.wait()


def finding_ids():
    _, refusal = spilltop("demo", "--ignore", "?")
    return re.search(r"choose from (.*) \(", refusal)[1].split(", ")


def frame_keys():
    return declared(inspect.type_info(Frame))


def recording_keys():
    return declared(inspect.type_info(Sample))


def declared(kind, path=""):
    """The path and type of every value that the type can hold, and each word it can be."""
    match kind:
        case inspect.StructType(array_like=True):
            for place, field in enumerate(kind.fields):
                yield from declared(field.type, f"{path}[{place}]")
        case inspect.StructType() | inspect.DataclassType():
            for field in kind.fields:
                yield from declared(field.type, f"{path}.{field.encode_name}")
        case inspect.TupleType():
            for place, item in enumerate(kind.item_types):
                yield from declared(item, f"{path}[{place}]")
        case inspect.CollectionType():
            yield from declared(kind.item_type, f"{path}[]")
        case inspect.DictType():
            for key in getattr(kind.key_type, "values", "*"):
                yield from declared(kind.value_type, f"{path}.{key}")
        case inspect.UnionType():
            for member in kind.types:
                yield from declared(member, path)
        case inspect.Metadata():
            yield from declared(kind.type, path)
        case inspect.NoneType():
            pass
        case _:
            yield f"{path} {JSON_TYPES.get(type(kind), 'any')}"
            yield from (f'{path} "{word}"' for word in getattr(kind, "values", ()))


def fit_keys():
    with tempfile.TemporaryDirectory() as folder:
        model = write_hollow(Path(folder, "model.gguf"), blueprints.DENSE)
        return key_paths(json.loads(spilltop("fit", model, "--vram", "24GiB", "--json")[1]))


def key_paths(value, path=""):
    """Of every key in a JSON value."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from key_paths(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")


def metrics():
    collector = FrameCollector(stale_after_s=60)
    collector.publish(full_frame())
    for family in collector.collect():
        for sample in family.samples:
            labels = (k if k in FREE_LABELS else f'{k}="{v}"' for k, v in sample.labels.items())
            yield f"{sample.name}{{{','.join(sorted(labels))}}} {family.type}"


TOPICS = {
    "flag": flags,
    "exit": exit_codes,
    "finding": finding_ids,
    "frame": frame_keys,
    "fit": fit_keys,
    "metric": metrics,
    "recording": recording_keys,
}

if __name__ == "__main__":
    for topic, facts in TOPICS.items():
        print(*(f"{topic} {fact}" for fact in sorted(set(facts()))), sep="\n")
