"""Makes a recording that can be published: no folder or cgroup of this machine is named in it."""

import re
import subprocess
import threading
from contextlib import closing, contextmanager

import msgspec
import psutil

from spilltop.probes.discovery.target import by_pid
from spilltop.probes.readings.sample import Sample
from spilltop.probes.sampler import Sampler
from spilltop.probes.saved.recording import Recorder
from tests.support.llama_server import free_port, wait_for

_CGROUP = re.compile(r'"(/sys/fs/cgroup/\w+)?/[^"]*?spilltop-test-\w+')


@contextmanager
def recording(pid, path, folder, amend=lambda sample: sample):
    """Records the server, which runs in a test cgroup on files in `folder`, during the block."""

    def record():
        for sample in sampler.samples():
            text = msgspec.json.encode(amend(sample)).decode().replace(str(folder), "/models")
            recorder.write(msgspec.json.decode(_CGROUP.sub(r'"\1/llm', text), type=Sample))

    path.unlink(missing_ok=True)
    sampler, thread = Sampler(by_pid(pid), 1.0, None, None), threading.Thread(target=record)
    with closing(Recorder(path)) as recorder:
        thread.start()
        try:
            yield
        finally:
            sampler.close()
            thread.join()


@contextmanager
def rpc_device(llama_server, threads):
    """llama.cpp's RPC server, from beside that binary: its process and its address."""
    port = free_port()
    command = [llama_server.with_name("ggml-rpc-server"), "-p", str(port), "-t", str(threads)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as device:
        try:
            wait_for(device.net_connections, "the RPC server")
            yield device, f"127.0.0.1:{port}"
        finally:
            device.kill()
