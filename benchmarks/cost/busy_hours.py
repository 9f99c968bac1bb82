"""Runs made-up Samples through all that remembers, and prints the RSS in MiB for each hour."""

import sys

import psutil
from msgspec.structs import replace

from spilltop.diagnosis.engine import Diagnosis
from spilltop.diagnosis.text import MIB
from spilltop.probes.readings.sample import Sample
from spilltop.probes.recording import RewindBuffer
from spilltop.tui.layout import Captions, screen_rows
from spilltop.tui.viewer import Viewer
from tests.support.busy_samples import busy_samples

REQUEST_S = 20
RESTART_S = 120  # so that the bounded lists of runs and findings are full within two hours
DRAW_EVERY_S = 60


def main(hours: int) -> None:
    diagnosis, rewind, viewer = Diagnosis(), RewindBuffer(), Viewer()
    for second, made_up in enumerate(busy_samples(hours * 3600 + 1, threads=16, hits=20)):
        sample = _with_turnover(made_up, second)
        rewind.add(sample)
        viewer.receive(diagnosis.update(sample))
        if second % DRAW_EVERY_S == 0:
            screen_rows(viewer, Captions(), 120, 40)
        if second % 3600 == 0:
            print(psutil.Process().memory_info().rss / MIB)


def _with_turnover(sample: Sample, second: int) -> Sample:
    """Requests and processes come and go, as whatever is kept for each of them must."""
    (server,) = sample.servers
    assert server.api
    requests, restarts = second // REQUEST_S, second // RESTART_S
    polls = tuple(
        replace(poll, slots=tuple(replace(s, task=10 * requests + s.id) for s in poll.slots or ()))
        for poll in server.api.polls
    )
    launch = replace(server.launch, pid=4242 + restarts, started_at=float(restarts * RESTART_S))
    server = replace(server, launch=launch, api=replace(server.api, polls=polls))
    return replace(sample, servers=(server,))


if __name__ == "__main__":
    main(int(sys.argv[1]))
