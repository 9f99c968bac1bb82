"""Simulated conversations, as the log of a server that prefills 500 tokens a second tells them."""

import random

import pytest

from spilltop.diagnosis.requests.tracker import RequestTracker
from spilltop.probes.readings.api import Api, Props
from spilltop.probes.readings.log import LoggedRequest
from spilltop.probes.readings.sample import Launch, Server
from tests.support import blueprints

REPLY = 100
NO_RAM_CACHE = {"--cache-ram": "0"}
LRU = {"slot_choice": "lru"}


def requests(*turns, flags=None, model=blueprints.LLAMA_8B, context=131072, **every):
    """A turn is its prompt's length, the cached part, and what else the log says of it."""
    tracker, seen = RequestTracker(0), []
    api = Api("ready", Props(slots=1, slot_context_tokens=context))
    tracker.follow(
        Server(Launch("llama.cpp", flags=flags or {}), api=api, model=model.reading()), 0
    )
    for number, (prompt, cached, *more) in enumerate(turns):
        new, facts = prompt - cached, every | (more[0] if more else {})
        timings = (1.0, new / 500, REPLY, 2.0, True)
        log = LoggedRequest(1000 * number, 0, prompt, cached, new, *timings, **facts)
        tracker.read_log([log], 1000.0 * number)
        seen.append(tracker.requests[-1])
    return seen


def causes(*turns, **settings):
    return [r.cache_miss and r.cache_miss.cause for r in requests(*turns, **settings)]


def similar(shared, prompt):
    return {"slot_choice": "similarity", "similarity": round(shared / prompt, 3)}


def test_a_changed_prompt_is_told_with_its_token_and_the_time_is_split():
    last = requests(*((n, 3000, similar(3000, n)) for n in (9000, 9500, 10000)))[-1]
    miss, budget = last.cache_miss, last.budget_s
    assert (miss.cause, miss.tokens, miss.changed_at_token) == ("prompt-changed", 6500, 3000)
    assert miss.proven
    assert budget.prefill_repeated + budget.prefill_new == pytest.approx(14)
    assert miss.lost_s == budget.prefill_repeated == pytest.approx(13, rel=0.02)


def test_a_first_turn_a_long_new_document_and_a_long_tool_output_are_no_miss():
    turns = [(8000, 0), (8300, 8099), (30000, 8399), (30500, 30099), (12000, 0), (50000, 0)]
    assert causes(*turns) == [None] * 6


def test_two_chats_that_the_ram_cache_holds_are_no_miss():
    turns = [(4000, 0), (4400, 0), (4300, 4099), (4700, 4499), (5400, 4399), (5000, 4799)]
    assert causes(*turns, **LRU) == [None] * 6


@pytest.mark.parametrize("second", [4000, 4050, 4400, 9000])
def test_two_chats_in_one_slot_evict_each_other(second):
    turns = [(first + 300 * turn, 0) for turn in range(5) for first in (4000, second)]
    assert causes(*turns, flags=NO_RAM_CACHE, **LRU)[-4:] == ["evicted"] * 4


def test_a_side_request_is_named():
    turns = [(20000, 0), (250, 0), (20300, 0), (260, 0), (20700, 0)]
    miss = requests(*turns)[-1].cache_miss
    assert (miss.cause, miss.tokens, miss.evicted_by_tokens) == ("evicted", 20300, 260)


def test_a_side_request_is_not_blamed_where_the_ram_cache_lost_nothing():
    turns = [(20000, 0), (250, 0), (20300, 0), (260, 0), (20700, 0)]
    assert causes(*turns, **LRU)[-1] == "prompt-changed"


def test_a_chat_that_comes_back_after_another_was_dropped_from_a_small_cache():
    dropped = {"cache_evictions": 1, "evicted_bytes": 9 << 30}
    turns = [(20000, 0), (20300, 20099), (9000, 0, dropped), (9400, 9099), (20700, 0)]
    miss = requests(*turns, **LRU)[-1].cache_miss
    assert (miss.cause, miss.evicted_bytes, miss.proven) == ("cache-too-small", 9 << 30, True)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (blueprints.HYBRID, "no-checkpoint"),
        (blueprints.GEMMA3_27B, "no-checkpoint"),
        (blueprints.LLAMA_8B, "cache-off"),
    ],
)
def test_a_shared_start_that_went_unused_needs_no_history(model, cause):
    [request] = requests((5000, 0, similar(4800, 5000)), model=model)
    assert (request.cache_miss.cause, request.cache_miss.tokens) == (cause, 4800)


def test_prompts_of_one_length_are_a_miss_only_for_a_window_and_only_if_the_log_allows():
    turns = [(900, 0)] * 4
    assert causes(*turns, model=blueprints.GEMMA3_27B)[-1] == "no-checkpoint"
    assert causes(*turns, model=blueprints.GEMMA3_27B, **LRU)[-1] is None
    assert causes(*turns)[-1] is None


@pytest.mark.parametrize(("moves", "cause"), [(0, "prompt-changed"), (400, "no-checkpoint")])
def test_with_no_log_reuse_that_stays_put_is_the_prompts_doing_and_not_the_windows(moves, cause):
    turns = [(5000 + 400 * turn, 1200 + moves * turn) for turn in range(4)]
    assert causes(*turns, model=blueprints.GEMMA3_27B)[-1] == cause


def test_the_token_of_a_change_does_not_wander_with_the_logs_rounding():
    turns = [(n, 1208, similar(1208, n)) for n in range(12000, 14000, 300)]
    assert {r.cache_miss.changed_at_token for r in requests(*turns)[2:]} == {1208}


def test_a_prompt_that_is_cut_to_fit_by_the_server_or_the_client():
    cut = {"uncut_tokens": 6000, "cut_to_tokens": 4096}
    assert causes((4096, 0, cut), (4096, 4, cut)) == [None, "prompt-cut"]
    trimmed = [(7000, 0), (7600, 7099), (7300, 40)]
    assert causes(*trimmed, context=8192, **LRU)[-1] == "prompt-cut"


@pytest.mark.parametrize(("context", "cause"), [(8192, "prompt-cut"), (65536, "prompt-changed")])
def test_a_chat_that_drops_as_much_as_it_adds_is_no_benchmark(context, cause):
    turns = [(6400, 0), (7000, 6499), *[(7000, 40)] * 4]
    assert causes(*turns, context=context, **LRU)[2:] == [cause] * 4
    assert not any(causes((7000, 0), (7000, 6999), *turns[2:], context=context, **LRU))


@pytest.mark.parametrize("settings", [{}, LRU, {"flags": NO_RAM_CACHE}])
@pytest.mark.parametrize("lengths", [(1000, 8000), (3000, 4000), (3980, 4020)])
def test_unrelated_documents_are_seldom_taken_for_a_conversation(lengths, settings):
    draw = random.Random(1)
    found = causes(*((draw.randint(*lengths), 500) for _ in range(200)), **settings)
    assert sum(map(bool, found)) <= 4
