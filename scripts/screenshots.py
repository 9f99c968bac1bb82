"""Regenerates screenshots/: the real screen in tmux, playing the demo up to a chosen moment."""

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from scripts.terminal_image import save
from spilltop.commands.demo import RECORDING
from spilltop.diagnosis.engine import Diagnosis
from spilltop.probes.recording import Recorder, read_recording
from tests.support.programs import ROOT, SPILLTOP
from tests.support.tmux import Pane

SHOTS = {
    "healthy": (None, (120, 40)),
    "offload": ("partial-offload", (120, 40)),
    "thrashing": ("thrashing", (120, 40)),
    "small-pane": ("partial-offload", (60, 16)),
}


def samples_until(finding_id):
    """Up to the last decode under this verdict."""
    samples = list(read_recording(RECORDING))
    last = max(
        index
        for index, frame in enumerate(Diagnosis().frames(samples))
        if frame.verdict.finding_id == finding_id
        and any(server.decode_tokens_per_s for server in frame.servers)
    )
    return samples[:last]


def shoot(name, finding_id, size):
    with tempfile.TemporaryDirectory() as scratch:
        excerpt = Path(scratch, "demo")
        with closing(Recorder(excerpt)) as recorder:
            for sample in samples_until(finding_id):
                recorder.write(sample)
        command = [*SPILLTOP, "replay", excerpt, "--speed", 1000]
        with closing(Pane(Path(scratch), command, size, {"TZ": "UTC"})) as pane:
            pane.wait_for("ENDED")
            time.sleep(1)
            save(pane.dump(), ROOT / "screenshots" / f"{name}.svg")


if __name__ == "__main__":
    for name in sys.argv[1:] or SHOTS:
        shoot(name, *SHOTS[name])
