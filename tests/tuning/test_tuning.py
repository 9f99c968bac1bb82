import json
import random
import signal
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spilltop.diagnosis.advice.llama_flags import arguments
from spilltop.diagnosis.memory.room import room_before_loading
from spilltop.diagnosis.memory.search import fits
from spilltop.diagnosis.memory.settings import Settings, settings_from
from spilltop.diagnosis.memory.shape import shape_of
from spilltop.diagnosis.text import GIB, MIB
from spilltop.tuning import results
from spilltop.tuning.bench import parse_devices, parse_trial
from spilltop.tuning.choice import Candidate, Trial, beats, choose
from spilltop.tuning.plan import Machine, make_plan, remaining
from tests.support.blueprints import GPT_OSS_120B, LLAMA_8B, LLAMA_70B

CANDIDATE = Candidate(Settings(), 8)


def plan_for(blueprint, vram_gib=(24,), ram_gib=96, flags=(), **options):
    room = room_before_loading([int(gib * GIB) for gib in vram_gib])
    asked = settings_from({"--ctx-size": "16384", **dict(flags)})
    machine = Machine(room, int(ram_gib * GIB), cores=8, cpus=16)
    return make_plan(shape_of(blueprint.reading()), asked, machine, reply_tokens=512, **options)


def measured(candidate, prefill, decode, spread=0.01):
    around = (1 - spread, 1, 1 + spread)
    return Trial(candidate, tuple(prefill * x for x in around), tuple(decode * x for x in around))


def play(plan, run, most=99):
    trials = []
    while len(trials) < most and (candidates := remaining(plan, trials)):
        trials.append(run(candidates[0]))
    assert len(trials) < 99
    return trials


def advice(plan, trials, given=()):
    choice = choose(trials, plan.workload)
    flags = arguments(results.server_flags(plan, dict(given), choice))
    return " ".join(results.conclusions(plan, trials, choice)), " ".join(flags)


def rtx_3090(candidate):
    """Through the two figures reported for gpt-oss-120b: 380 and 32.3, then 2090 and 30.1."""
    share = (512 / candidate.settings.ubatch - 1 / 16) / (15 / 16)
    return measured(candidate, 1 / (share / 380 + (1 - share) / 2090), 30.1 + 2.2 * min(share, 1))


def test_for_gpt_oss_on_24_gib_a_larger_batch_is_paired_with_more_experts_on_the_cpu():
    plan = plan_for(GPT_OSS_120B)
    pairs = sorted((layout.ubatch, layout.n_cpu_moe) for layout in plan.layouts)
    moved = [experts for _, experts in pairs]
    assert moved == sorted(moved)
    assert 23 <= dict(pairs)[512] <= 26
    assert 27 <= dict(pairs)[8192] <= 29
    assert all(fits(plan.shape, layout, room_before_loading([24 * GIB])) for layout in plan.layouts)
    assert all(layout.ubatch <= layout.batch for layout in plan.layouts)
    assert plan.workload.prompt_tokens == 8192


def test_a_budget_of_two_runs_is_enough_to_find_the_large_gain():
    plan = plan_for(GPT_OSS_120B)
    words, flags = advice(plan, play(plan, rtx_3090, most=2))
    assert "prefill ×5.5, decode -7%" in words
    assert f"--n-cpu-moe {plan.layouts[1].n_cpu_moe} -ub 8192 -b 8192 -t 8" in flags


def test_threads_are_tried_on_the_winner_and_both_sides_of_the_win_run_again():
    trials = play(plan_for(GPT_OSS_120B), rtx_3090)
    assert [(t.candidate.settings.ubatch, t.candidate.threads) for t in trials[6:]] == [
        *[(8192, 4), (8192, 16), (8192, 6)],
        *[(512, 8), (8192, 8)],
    ]


def test_a_dense_model_gives_up_layers_for_a_larger_batch():
    layers = {layout.ubatch: layout.gpu_layers for layout in plan_for(LLAMA_70B).layouts}
    assert 0 < layers[4096] < layers[512] < 81


def test_a_model_that_fits_whole_varies_only_the_batch():
    plan = plan_for(LLAMA_8B)
    assert [layout.ubatch for layout in plan.layouts] == [512, 2048, 1024, 256]
    assert plan.threads == (8,)


def test_with_no_gpu_threads_come_first():
    plan = plan_for(LLAMA_8B, vram_gib=())
    trials = play(plan, lambda candidate: measured(candidate, 50, 8))
    assert [trial.candidate.threads for trial in trials] == [8, 4, 16, 6, 8]
    assert "-ngl 0 -ub 512" in advice(plan, trials)[1]


def test_what_cannot_fit_is_left_out_with_the_reason():
    small_card = plan_for(GPT_OSS_120B, vram_gib=(6,))
    assert "-ub 8192: its buffers leave no VRAM for the model" in small_card.pruned
    little_ram = plan_for(GPT_OSS_120B, ram_gib=42)
    assert "-ub 8192: what it moves to the CPU does not fit in RAM" in little_ram.pruned
    assert all(layout.ubatch < 8192 for layout in small_card.layouts + little_ram.layouts)


def test_no_batch_is_larger_than_the_prompt_nor_the_prompt_than_the_context():
    plan = plan_for(GPT_OSS_120B, flags={"--ctx-size": "2048"})
    assert max(layout.ubatch for layout in plan.layouts) == plan.workload.prompt_tokens == 2048


def test_the_users_own_settings_are_the_baseline_if_they_fit():
    plan = plan_for(GPT_OSS_120B, flags={"--cpu-moe": "", "--ubatch-size": "1024"}, threads=12)
    first = remaining(plan, [])[0]
    assert results.name_of(plan.shape, first) == "-ngl 99 --n-cpu-moe 36 -ub 1024 -t 12"
    plan = plan_for(GPT_OSS_120B, flags={"--n-gpu-layers": "99"})
    assert plan.pruned == ("the placement that you gave: it does not fit in VRAM",)
    assert plan.layouts[0].n_cpu_moe > 0


def test_the_command_keeps_the_users_flags_but_for_those_that_were_tuned():
    given = {"--cache-type-k": "q8_0", "--cpu-moe": "", "--ubatch-size": "512"}
    plan = plan_for(GPT_OSS_120B, flags=given)
    flags = advice(plan, play(plan, rtx_3090), given)[1]
    assert flags.startswith("-ctk q8_0 -c 16384 -fa on -ngl 99 --n-cpu-moe 2")
    assert flags.count("-ub") == flags.count("cpu-moe") == 1


@pytest.mark.parametrize(
    ("blueprint", "moved"), [(GPT_OSS_120B, (0, 2)), (LLAMA_70B, (-5, 0))], ids=["moe", "dense"]
)
def test_a_run_that_is_out_of_memory_is_tried_again_with_less_on_the_gpu(blueprint, moved):
    plan = plan_for(blueprint)
    failed = Trial(remaining(plan, [])[0], failure="out of memory", out_of_memory=True)
    before, after = failed.candidate.settings, remaining(plan, [failed])[0].settings
    assert (after.gpu_layers - before.gpu_layers, after.n_cpu_moe - before.n_cpu_moe) == moved
    assert after.ubatch == before.ubatch


@pytest.mark.parametrize(("out_of_memory", "runs"), [(True, 18), (False, 6)])
def test_the_search_ends_when_every_run_fails(out_of_memory, runs):
    plan = plan_for(GPT_OSS_120B)
    trials = play(plan, lambda candidate: Trial(candidate, (), (), "no", out_of_memory))
    assert len(trials) == runs
    assert choose(trials, plan.workload) is None


@pytest.mark.parametrize(
    ("one", "other", "wins"),
    [
        ((109, 110, 111), (99, 100, 101), True),
        ((100, 110, 120), (99, 100, 101), False),
        ((102, 102, 102), (100, 100, 100), False),
        ((104, 104, 104), (100, 100, 100), True),
    ],
)
def test_a_gap_counts_only_beyond_the_spread_and_a_floor(one, other, wins):
    assert beats(one, other) == wins


def test_pure_noise_almost_never_makes_a_winner():
    plan, chance = plan_for(GPT_OSS_120B), random.Random(1)

    def noisy(candidate):
        drift = chance.gauss(1, 0.02)
        draws = [drift * chance.gauss(1, 0.05) for _ in range(6)]
        return Trial(candidate, tuple(400 * x for x in draws[:3]), tuple(30 * x for x in draws[3:]))

    words = [advice(plan, play(plan, noisy))[0] for _ in range(100)]
    assert sum(text.startswith("No winner") and "No thread count" in text for text in words) >= 95


def test_a_win_over_a_cold_first_run_does_not_survive_the_second_look():
    plan, slow = plan_for(LLAMA_8B), iter([0.8])
    trials = play(plan, lambda candidate: measured(candidate, 4000, 100 * next(slow, 1)))
    assert advice(plan, trials[:4])[0].count("beats") == 1
    assert advice(plan, trials)[0].startswith("No winner: nothing beats -ngl 99 -ub 512")


def test_of_winners_within_noise_of_each_other_the_smallest_batch_is_taken():
    plan = plan_for(LLAMA_8B, prompt_tokens=8192)
    prefill = {256: 1000, 512: 2000, 1024: 4000, 2048: 4020}
    words, flags = advice(plan, play(plan, lambda c: measured(c, prefill[c.settings.ubatch], 99)))
    assert "-ub 1024" in flags
    assert "decode within noise. -ngl 99 -ub 2048 is within noise of it." in words


def test_a_long_reply_weighs_decode_over_prefill():
    plan = plan_for(GPT_OSS_120B)
    plan = replace(plan, workload=replace(plan.workload, reply_tokens=100_000))
    assert "-ub 512 " in advice(plan, play(plan, rtx_3090))[1]


def test_each_phase_gets_its_own_thread_count():
    plan = plan_for(LLAMA_8B, vram_gib=())
    speeds = {4: (30, 9), 6: (40, 8.1), 8: (50, 8), 16: (60, 5)}
    words, flags = advice(plan, play(plan, lambda c: measured(c, *speeds[c.threads])))
    assert flags.endswith("-t 4 -tb 16")
    assert "-tb 16 beats -t 8 in prefill: +20%" in words


def test_a_winner_that_fails_its_second_run_is_not_advised():
    plan, seen = plan_for(GPT_OSS_120B), []

    def flaky(candidate):
        seen.append(candidate)
        if candidate.settings.ubatch == 8192 and seen.count(candidate) > 1:
            return Trial(candidate, failure="crashed")
        return rtx_3090(candidate)

    assert "-ub 4096" in advice(plan, play(plan, flaky))[1]


def test_the_table_shows_both_phases_with_their_spread_in_80_columns():
    plan = plan_for(GPT_OSS_120B)
    trials = [*play(plan, rtx_3090, most=2), Trial(CANDIDATE, failure="out of memory")]
    _, first, second, failed = lines = results.table(plan, trials)
    assert first.split()[-6:] == ["380", "±1%", "32.3", "±1%", "37.4", "s"]
    assert "2090" in second
    assert failed.endswith("out of memory")
    assert max(map(len, lines)) <= 80


def result(n_prompt, samples):
    return json.dumps({"n_prompt": n_prompt, "samples_ts": samples}) + "\n"


@pytest.mark.parametrize(
    ("log", "exit_code", "failure"),
    [
        (
            "allocating 6400.00 MiB on device 0: cudaMalloc failed: out of memory",
            1,
            "out of memory",
        ),
        ("vk::Device::allocateMemory: ErrorOutOfDeviceMemory", -6, "out of memory"),
        ("", -signal.SIGKILL, "killed, most likely for want of RAM"),
        ("ok\nerror: \x1b[2Jbad\nmain: error: failed to load", 1, "error: ?[2Jbad"),
        ("", -signal.SIGSEGV, "no result, signal 11"),
    ],
)
def test_a_failed_run_is_given_its_cause(log, exit_code, failure):
    assert parse_trial(CANDIDATE, result(512, [1, 2, 3]), log, exit_code).failure == failure


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.lists(st.floats() | st.none(), min_size=2, max_size=4), st.text('{}[]":,\n 1(M', max_size=30)
)
def test_any_output_gives_usable_speeds_or_a_failure(samples, junk):
    output = f"{junk}\n{result(512, samples)}{result(0, [1, 2, 3])}"
    trial = parse_trial(CANDIDATE, output, junk, 0)
    assert trial.failure or (len(trial.prefill) == 3 and all(0 < x <= 1e9 for x in trial.prefill))
    assert parse_devices(junk) == []


def test_devices_with_no_memory_are_not_gpus():
    listing = "  CUDA0: A (b) (24576 MiB, 23000 MiB free)\n  BLAS: MKL (0 MiB, 0 MiB free)\n"
    assert parse_devices(listing) == [("A (b)", 23000 * MIB)]


def test_a_batch_whose_buffers_would_push_layers_off_the_gpu_is_not_worth_a_run():
    """An 8B model just fits 8 GiB. Each layer on the CPU takes some ten times as long."""
    plan = plan_for(LLAMA_8B, (7.5,))
    assert any("of decode" in reason for reason in plan.pruned)
    assert plan.layouts[0].ubatch == 512


def test_threads_too_few_for_the_ram_are_tried_last():
    asked = settings_from({"--ctx-size": "4096"})
    machine = Machine(room_before_loading([]), 96 * GIB, cores=4, cpus=8)
    plan = make_plan(shape_of(LLAMA_8B.reading()), asked, machine, reply_tokens=128)
    assert plan.threads.index(8) < plan.threads.index(2)
