from msgspec.structs import replace

from spilltop.diagnosis.frame.request import Request
from spilltop.diagnosis.history.summary import merged, summary_of, worth_comparing
from spilltop.probes.readings.past import Timing
from tests.support.past import Served, past_run


def test_a_long_run_keeps_a_few_requests_of_each_depth():
    run = past_run(speed=None)
    for task in range(500):
        timing = Timing(task, float(task), 30_000 if task == 250 else 100, 50, 20.0)
        run = merged(run, replace(run, decode=(timing,)))
    assert [timing.task for timing in run.decode] == [0, 1, 2, 3, 250, 496, 497, 498, 499]


def test_many_reloads_do_not_push_out_the_set_up_before():
    fast = past_run(0)
    reloads = [past_run(n, flags={"--threads": "1"}) for n in range(1, 50)]
    other = past_run(60, model="other", server_id="llama.cpp-2")
    chosen = worth_comparing(past_run(70), [fast, *reloads, other])
    assert chosen == (reloads[-1], reloads[-2], reloads[0], fast)


def test_without_requests_only_a_steady_speed_is_remembered():
    scene = Served()

    def remembered(elapsed_s):
        frame = replace(scene.frame.servers[0], decode_tokens_per_s=9.0, phase_elapsed_s=elapsed_s)
        sample = scene.samples[-1]
        return summary_of(sample, sample.servers[0], frame).last_decode_tokens_per_s

    assert (remembered(0.4), remembered(5)) == (None, 9.0)


def test_a_prompt_that_was_all_but_cached_is_no_measure_of_prefill():
    scene = Served()
    requests = (
        Request(1, 0.0, prefilled_tokens=40, prefill_tokens_per_s=200.0),
        Request(2, 9.0, prefilled_tokens=1, prefill_tokens_per_s=55.0),
    )
    sample, frame = scene.samples[-1], replace(scene.frame.servers[0], requests=requests)
    assert summary_of(sample, sample.servers[0], frame).last_prefill_tokens_per_s == 200.0
