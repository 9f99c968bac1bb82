import pytest

from spilltop.diagnosis.frame import Frame, ServerFrame
from spilltop.diagnosis.frame.cpu import CpuUse, PhaseProfile
from spilltop.diagnosis.frame.finding import Finding, Verdict
from spilltop.diagnosis.hotspots.demand import pids_to_sample

VERDICT = Verdict("ok", "HEALTHY", "")


def is_sampled(phase="decode", source="slots", samples=100, cpus=4.0, warned_s_ago=None):
    profiles = {"decode": PhaseProfile("perf", samples, "", {}, ())}
    state = {"phase": phase, "phase_source": source, "cpu": CpuUse(cpus), "profiles": profiles}
    server = ServerFrame(pid=7, kind="llama.cpp", verdict=VERDICT, **state)
    findings = ()
    if warned_s_ago is not None:
        words = {"id": "thrashing", "title": "", "evidence": (), "fix": ""}
        findings = (Finding(severity="warning", pid=7, raised_time=100 - warned_s_ago, **words),)
    frame = Frame(time=100, elapsed_s=0, verdict=VERDICT, servers=(server,), findings=findings)
    return pids_to_sample(frame) == {7}


@pytest.mark.parametrize(
    "state",
    [
        {"phase": "prefill"},
        {"samples": 20},
        {"source": "symbols"},
        {"phase": "unknown", "source": None},
        {"warned_s_ago": 1},
    ],
)
def test_a_server_is_sampled_throughout_while_the_diagnosis_lacks_something(state):
    assert is_sampled(**state)


@pytest.mark.parametrize(
    "state", [{}, {"warned_s_ago": 60}, {"samples": 2, "cpus": 0.05}, {"phase": "loading"}]
)
def test_otherwise_the_spells_do(state):
    assert not is_sampled(**state)
