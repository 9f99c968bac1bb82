"""Records a given llama-server through each phase, with its own timings beside it, for a test.

The build needs RPC, whose server on loopback serves as the device for 20 of the 31 layers:

    python -m scripts.record_fixture PATH/TO/llama-server tests/recordings/NAME
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from scripts.recording import recording
from tests.support.cgroups import child_cgroup
from tests.support.llama_server import LlamaServer, random_prompt, rpc_device
from tests.support.models import Models
from tests.support.truth import Truth


def converse(truth):
    prompt = random_prompt(1100)
    for turn in (prompt, prompt + random_prompt(500)):
        time.sleep(3)
        truth.complete(turn, 450)
    with ThreadPoolExecutor() as pool:
        pool.submit(truth.complete, 16, 300)
        time.sleep(2)
        truth.complete(1200, 8)
    time.sleep(4)


def main(binary, stem):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _, address = stack.enter_context(rpc_device(binary, threads=1))
        flags = ("-m", Models(folder).dense, "-c", 8192, "-b", 256, "-t", 1, "--metrics")
        options = {"binary": binary, "wrapper": stack.enter_context(child_cgroup()).wrapper}
        server = LlamaServer(folder / "server.log", *flags, "--rpc", address, "-ngl", 20, **options)
        stack.callback(server.stop)
        truth = Truth(server.wait_until_ready())
        with recording(server.pid, Path(f"{stem}.jsonl.gz"), folder):
            converse(truth)
    Path(f"{stem}.timings.json").write_text(json.dumps(list(map(asdict, truth.answers)), indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
