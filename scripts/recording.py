"""Makes a recording that can be published: no folder or cgroup of this machine is named in it."""

import re
import threading
from contextlib import closing, contextmanager

import msgspec

from spilltop.probes.discovery.target import by_pid
from spilltop.probes.readings.sample import Sample
from spilltop.probes.sampler import Sampler
from spilltop.probes.saved.recording import Recorder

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
