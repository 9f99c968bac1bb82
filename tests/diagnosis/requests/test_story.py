from typing import get_args

from msgspec.structs import replace

from spilltop.diagnosis.frame.request import CacheMiss, MissCause, Request, RequestBudget
from spilltop.diagnosis.requests.story import story

TURN = Request(
    task=1,
    start_time=0,
    outcome="done",
    cached_tokens=1100,
    prefilled_tokens=4900,
    decoded_tokens=330,
    decode_tokens_per_s=11.4,
    budget_s=RequestBudget(queue=2.5, load=0, prefill_repeated=0, prefill_new=12, decode=29),
    duration_s=43.6,
)


def test_a_plain_turn_is_one_sentence_in_the_order_of_its_steps():
    assert story(TURN) == (
        "The request finished after 44 s; it waited at least 2.5 s in the queue, computed 4,900"
        " prompt tokens in 12 s (1,100 more were cached), and wrote 330 tokens in 29 s at 11.4"
        " tok/s."
    )


def test_a_cause_that_is_not_proven_is_hedged():
    miss = CacheMiss("prompt-changed", 4000, 9.8, proven=True, changed_at_token=1100)
    assert story(replace(TURN, cache_miss=miss)).endswith(
        "missed 4,000 tokens at a cost of 9.8 s, because the client changed the prompt at token"
        " 1,100."
    )
    assert "probably because" in story(replace(TURN, cache_miss=replace(miss, proven=False)))


def test_each_cause_has_words_of_its_own():
    stories = {story(replace(TURN, cache_miss=CacheMiss(c, 300))) for c in get_args(MissCause)}
    assert len(stories) == len(get_args(MissCause))
    assert not any("None" in each for each in stories)


def test_a_timeout_says_how_far_it_got_and_what_it_needed():
    budget = RequestBudget(prefill_new=60)
    cancelled = Request(1, 0, outcome="cancelled", attempt=2, duration_s=60, budget_s=budget)
    assert story(replace(cancelled, prefill_progress=0.55, prefill_needed_s=130)) == (
        "Attempt 2 was given up by the client after 60 s, before its first token; it got 55%"
        " through its prompt in 60 s (the whole prefill takes about 2 min)."
    )


def test_a_failure_gives_its_reason_and_an_unseen_end_is_not_called_done():
    failed = Request(1, 0, outcome="failed", error="the GPU was lost")
    assert story(failed) == "The request failed (the GPU was lost)."
    assert "only the server's log could tell" in story(Request(1, 0))
