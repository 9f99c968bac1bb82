"""From Frames and real figures to the report's last word."""

from dataclasses import replace

import pytest
from msgspec.structs import replace as changed

from gpu_check import comparisons as compare
from gpu_check import report
from gpu_check.observation import Observation
from gpu_check.report import Result
from gpu_check.scenes import Step
from gpu_check.server import Allocated, Timings
from spilltop.diagnosis.frame import Frame, ServerFrame
from spilltop.diagnosis.frame.finding import Finding, Verdict
from spilltop.diagnosis.frame.machine import GpuFrame
from spilltop.diagnosis.frame.memory import Memory, Placement, Usage
from spilltop.diagnosis.frame.speed import Speed

MIB = 1 << 20
HEALTHY = Verdict("ok", "HEALTHY", "Decode is as fast as expected")
SERVER = ServerFrame(
    pid=7,
    kind="llama.cpp",
    verdict=HEALTHY,
    speed=Speed(50, 55, 45, 65),
    placement=Placement(33, 33, 0, "flags"),
    memory=Memory(Usage(4400 * MIB, 512 * MIB, 110 * MIB), vram_held_bytes=5300 * MIB),
)
GPU = GpuFrame(0, "RTX", "nvidia", sm_percent=95, pcie_rx_bytes_per_s=6e9)


def observed(server=SERVER, findings=(), **fields):
    frames = [
        Frame(
            time=0, elapsed_s=0, verdict=HEALTHY, servers=(server,), gpus=(GPU,), findings=findings
        )
    ]
    allocated = Allocated(33, {"model": 4400 * MIB, "KV": 512 * MIB, "compute": 100 * MIB})
    answers = [Timings(8, 20, 201, 4000)]
    seen = Observation(7, 0, False, frames, frames, {}, answers, allocated, 5300 * MIB)
    return replace(seen, **fields)


def finding(finding_id, severity="warning"):
    return Finding(finding_id, severity, 7, "A title", (), "a fix")


def outcomes(comparisons):
    return {each.subject.split(",")[0]: each.outcome for each in comparisons}


def played(*comparisons, failure=None):
    return [Result("healthy", [Step("Decode", list(comparisons))], failure)]


def test_a_meter_is_held_against_dmon_in_dmons_unit():
    found = outcomes(compare.meters(observed(dmon={"sm": 60, "rxpci": 6269, "pwr": 150})))
    assert found["PCIe in"] == "match"
    assert found["sm"] == "MISMATCH"
    assert found["power"] == "MISMATCH"  # dmon has it, and we do not
    assert found["mem"] == "not made"


def test_with_no_dmon_no_meter_matches():
    assert set(outcomes(compare.meters(observed())).values()) == {"not made"}


@pytest.mark.parametrize(
    ("usage", "wrong"),
    [
        ((4400, 512, 110), []),
        ((4550, 512, 110), ["weights in VRAM"]),
        ((4400, 490, 110), ["KV cache in VRAM"]),
        ((4400, 512, 95), ["compute buffer"]),
        ((4400, 512, 130), ["compute buffer"]),
    ],
)
def test_memory_is_held_to_what_the_manual_promises(usage, wrong):
    memory = changed(SERVER.memory, vram=Usage(*(mib * MIB for mib in usage)))
    found = outcomes(compare.memory(observed(changed(SERVER, memory=memory))))
    assert [subject for subject, outcome in found.items() if outcome != "match"] == wrong


def test_figures_copied_from_the_log_prove_nothing():
    server = changed(SERVER, memory=changed(SERVER.memory, estimate=False))
    assert outcomes(compare.memory(observed(server)))["weights in VRAM"] == "not made"


@pytest.mark.parametrize(
    ("decode_ms", "simulated", "outcome"),
    [(4000, False, "match"), (8000, False, "MISMATCH"), (4000, True, "not made")],
)
def test_the_real_speed_must_lie_in_the_expected_range(decode_ms, simulated, outcome):
    seen = observed(answers=[Timings(8, 20, 201, decode_ms)], simulated=simulated)
    assert compare.expected_speed(seen).outcome == outcome


@pytest.mark.parametrize(
    ("promised", "outcome"), [(55, "match"), (100, "MISMATCH"), (None, "MISMATCH")]
)
def test_a_fix_must_give_the_speed_that_it_promised(promised, outcome):
    fix = changed(finding("partial-offload"), predicted_tokens_per_s=promised)
    assert next(compare.predicted_speed(fix, observed())).outcome == outcome


@pytest.mark.parametrize(
    ("findings", "named", "alone"),
    [
        ((), "MISMATCH", "match"),
        ((finding("pcie-bound"),), "match", "match"),
        ((finding("pcie-bound", "info"), finding("thrashing", "info")), "MISMATCH", "match"),
        ((finding("pcie-bound"), finding("slower-than-expected")), "match", "MISMATCH"),
    ],
)
def test_the_fault_must_be_warned_of_and_nothing_else(findings, named, alone):
    seen = observed(findings=findings)
    assert compare.warns_of(seen, "pcie-bound").outcome == named
    assert compare.no_false_alarm(seen, ["pcie-bound"]).outcome == alone


@pytest.mark.parametrize(
    ("simulated", "tokens_per_s", "outcome"),
    [(False, 5, "MISMATCH"), (True, 50, "MISMATCH"), (True, 5, "not made")],
)
def test_unrated_is_excused_only_by_a_simulated_cards_slowness(simulated, tokens_per_s, outcome):
    verdict = Verdict("ok", "UNRATED", "Decode runs")
    unrated = changed(SERVER, verdict=verdict, speed=Speed(tokens_per_s, 55, 45, 65))
    assert compare.healthy(observed(unrated, simulated=simulated)).outcome == outcome


def test_one_mismatch_fails_the_check_and_heads_the_report():
    seen = observed(dmon={"sm": 60})
    results = played(compare.healthy(seen), *compare.meters(seen))
    head = report.markdown({}, results, simulated=False).partition("## Scene")[0]
    assert not report.passed(results)
    assert "FAILED: 1 matched, 1 did not, and 8 could not be compared" in head
    assert "| 95 | 60 | give or take 12 | MISMATCH |" in head


def test_a_pass_takes_a_match_and_every_scene_played_to_its_end():
    match, unmade = compare.healthy(observed()), next(compare.meters(observed()))
    assert report.passed(played(match, unmade))
    assert not report.passed(played(unmade))
    assert not report.passed(played(match, failure="a request failed"))
    assert not report.passed([*played(match), Result("deep")])


def test_the_report_holds_no_home_folder_and_no_markup_from_outside():
    results = played(failure="cannot open /home/alice/m.gguf <img src=x>")
    text = report.markdown({"Card": "@someone"}, results, simulated=True)
    assert "alice" not in text
    assert "`@someone`" in text
    assert "<img src=x>`" in text
    assert "simulated" in text


def test_a_prefill_that_outlasts_the_steady_part_is_judged_at_its_end():
    steady, ended = observed(), observed(changed(SERVER, recent_tokens_per_s={"prefill": 410}))
    assert compare.prefill_speed(steady).outcome == "MISMATCH"
    seen = replace(steady, frames=steady.frames + ended.frames)
    assert compare.prefill_speed(seen).outcome == "match"


@pytest.mark.parametrize(("ours", "outcome"), [(205, "match"), (300, "MISMATCH"), (790, "match")])
def test_a_prefill_speed_is_held_against_single_prompts(ours, outcome):
    answers = [Timings(800, 1000, 1, 1), Timings(800, 4000, 1, 1)]
    seen = observed(changed(SERVER, recent_tokens_per_s={"prefill": ours}), answers=answers)
    assert compare.prefill_speed(seen).outcome == outcome


def test_a_rehearsal_excuses_a_faults_cost_but_not_its_absence():
    noted = observed(findings=(finding("partial-offload", "info"),), simulated=True)
    assert compare.warns_of(noted, "partial-offload").outcome == "not made"
    assert compare.warns_of(noted, "pcie-bound").outcome == "MISMATCH"
