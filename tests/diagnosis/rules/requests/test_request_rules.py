import pytest
from msgspec.structs import replace

from spilltop.probes.readings.api import Api, Poll, Props, Slot
from spilltop.probes.readings.log import Load, LoggedRequest
from tests.support.blueprints import GEMMA3_27B
from tests.support.rigs import rig
from tests.support.scenes import Scene


def answer(scene, *slots, **api):
    """One more second like the last, in which the server gives this answer, or none."""
    last, now = scene.samples[-1], float(len(scene.samples))
    polls = (Poll(now, now, slots),) if slots else ()
    server = replace(
        last.servers[0],
        api=Api("ready", scene.props, polls, pollable=True, **api),
        process=replace(last.servers[0].process, cpu_s=now),
    )
    scene.feed(replace(last, taken_at=now, wall_time=last.wall_time + 1, servers=(server,)))


@pytest.mark.parametrize(("queued", "flags"), [(2, ("-np", "3", "-c", "12288")), (0, None)])
def test_a_queue_in_the_metrics_asks_for_more_slots_of_the_same_size(queued, flags):
    scene = Scene(flags={"--parallel": "1", "--ctx-size": "4096"})
    scene.play("decode", queued=queued)
    finding = scene.finding("queueing")
    assert (finding and finding.fix_flags) == flags


@pytest.mark.parametrize(("next_task", "fires"), [(5, True), (100, False), (130, False)])
def test_without_metrics_a_task_id_shows_that_a_request_waited(next_task, fires):
    scene = Scene()
    scene.play("idle", 1)
    for decoded in range(20, 121, 20):
        answer(scene, Slot(0, True, 0, decoded, True))
    for decoded in (0, 10, 30):
        answer(scene, Slot(0, True, next_task, decoded, True))
    assert bool(scene.finding("queueing")) == fires


@pytest.mark.parametrize(("held_s", "fires"), [(31, True), (4, True), (2, False)])
def test_field_case_one_clients_prefill_stalls_anothers_decode(held_s, fires):
    scene = Scene(flags={"--parallel": "8", "--batch-size": "16384"}, props=Props(slots=8))
    scene.play("decode")
    asked_at = scene.samples[-1].taken_at + 0.1
    for _ in range(held_s):
        answer(scene, pending_at=asked_at, clients=2)
    finding = scene.finding("queueing")
    assert (finding and finding.fix_flags) == (("-b", "4096") if fires else None)


def cache_miss(*turns, flags=None, **attributes):
    """Each turn is the prompt's length and its cached part. Prefill runs at 500 tok/s."""
    scene = Scene(load=Load(), flags=flags, **attributes)
    for task, (prompt, cached) in enumerate(turns):
        new = prompt - cached
        request = LoggedRequest(task, 0, prompt, cached, new, 1.0, new / 500, 50, 2.0, True)
        scene.play("idle", 1, logged=[request])
    return scene.finding("prompt-cache-miss")


def test_field_case_a_coding_agent_whose_prefix_changes():
    finding = cache_miss((60000, 18577), (61200, 18577), (63900, 18577))
    assert finding.severity == "warning"
    assert finding.title == "Each turn computes 42,623 old prompt tokens again (85 s)"
    assert "near token 18,577" in finding.fix


def test_short_side_requests_between_the_turns_hide_nothing():
    assert cache_miss((4000, 0), (90, 0), (4300, 0), (95, 0), (4700, 0)).severity == "warning"


def test_a_sliding_window_is_offered_a_cache_that_can_go_back():
    setup = rig(GEMMA3_27B, "-c 8192 -ngl 99")
    held = {"model": setup.server.model, "image": setup.server.image, "gpus": setup.gpus}
    assert "--swa-full" in cache_miss((4000, 0), (4300, 0), (4700, 0), **held).fix


def test_an_embedding_server_has_no_turns():
    assert not cache_miss((4000, 0), (4300, 0), (4700, 0), flags={"--embeddings": ""})


def test_a_disabled_cache_is_the_fix():
    finding = cache_miss((4000, 0), (4300, 0), (4700, 0), flags={"--no-cache-prompt": ""})
    assert finding.fix_flags == ("--cache-prompt",)


@pytest.mark.parametrize(
    ("turns", "severity"),
    [
        ([(4000, 0), (4300, 4000), (4700, 4300)], None),
        ([(4000, 0), (4300, 0)], None),
        ([(4000, 0), (1500, 0), (9000, 0)], None),
        ([(4000, 0), (4000, 0), (4000, 0)], "info"),
        ([(4000, 900), (3100, 900), (3300, 900), (3900, 900)], "info"),
        ([(520, 0), (540, 0), (560, 0)], "warning"),
        ([(480, 0), (500, 0), (520, 0)], None),
        ([(10000, 0), (10100, 6900), (10200, 6900)], "warning"),
        ([(10000, 0), (10100, 7200), (10200, 7200)], None),
    ],
)
def test_only_a_long_prompt_redone_turn_after_turn_is_a_miss(turns, severity):
    finding = cache_miss(*turns)
    assert (finding and finding.severity) == severity
