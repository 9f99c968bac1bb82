"""One id for a server, whatever changes when it restarts."""

import pytest
from msgspec.structs import replace

from spilltop.diagnosis.engine import Diagnosis
from spilltop.probes.readings.api import Api, Props
from spilltop.probes.readings.model import Model
from spilltop.probes.readings.sample import Launch, Sample, Server
from tests.support.rigs import flags_of


def ready(pid, line, name=None, **launch):
    flags = flags_of(line)
    return Server(
        Launch("llama.cpp", pid, float(pid), "llama-server", flags, **launch),
        f"127.0.0.1:{flags.get('--port', 8080)}",
        Api("ready", Props(model_name=flags.get("--model"))),
        model=Model("llama", name) if name else None,
    )


def found(server):
    """As a real one is first seen: with no address, and with its header unread."""
    return replace(server, address=None, api=Api("connecting"), model=None)


def play(*moments):
    samples = (Sample(t, t, servers=tuple(servers)) for t, servers in enumerate(moments))
    return list(Diagnosis().frames(samples))


def ids(frames, pid):
    return {server.id for frame in frames for server in frame.servers if server.pid == pid}


FIRST = ready(1, "--model /m/Qwen3-14B-Q8_0.gguf --port 8080 --threads 8", "Qwen3 14B")


@pytest.mark.parametrize(
    "line",
    [
        "--model /m/Qwen3-14B-Q8_0.gguf --port 8080 --threads 2",
        "--model Qwen3-14B-Q8_0.gguf --port 9931 --threads 2",
        "--model /m/Qwen3-14B-UD-Q4_K_XL-00001-of-00002.gguf --port 9931 --threads 2",
        "--model /m/gemma.gguf --port 8080 --threads 2",
    ],
)
def test_a_restart_keeps_the_id_from_its_first_frame_and_is_compared(line):
    second = ready(2, line, "Its own name")
    frames = play([found(FIRST)], [FIRST], [], [found(second)], [second])
    assert len(ids(frames, 1) | ids(frames, 2)) == 1
    assert frames[-1].servers[0].comparison.changed_flags["--threads"] == ("8", "2")


def test_another_model_on_another_port_is_another_server():
    frames = play([FIRST], [ready(2, "--model gemma.gguf --port 9931")])
    assert ids(frames, 1).isdisjoint(ids(frames, 2))
    assert frames[-1].servers[0].comparison is None


def test_twins_never_share_an_id_and_each_gets_its_own_back():
    one, two = (ready(pid, f"--model m.gguf --port 808{pid}") for pid in (1, 2))
    new_two, new_one = ready(3, "--model m.gguf --port 8082"), ready(4, "--model m.gguf --port 1")
    frames = play([one], [one, found(two)], [one, two], [two], [], [new_one, new_two])
    assert len(ids(frames, 1)) == len(ids(frames, 2)) == 1
    assert ids(frames, 4) == ids(frames, 1) != ids(frames, 2) == ids(frames, 3)


def test_a_server_that_is_still_exiting_hands_its_id_to_the_one_that_loads():
    second = ready(2, "--model /m/Qwen3-14B-Q8_0.gguf --port 9931")
    before, both, _, after = play([FIRST], [FIRST, found(second)], [found(second)], [second])
    assert both.servers[0].id != both.servers[1].id
    assert after.servers[0].id == before.servers[0].id
    assert after.servers[0].comparison


def test_a_start_that_fails_is_left_out_of_the_comparison():
    failed, third = (ready(pid, f"--model m.gguf --port 8080 --threads {pid}") for pid in (2, 3))
    *_, frame = play([FIRST], [found(failed)], [third])
    assert frame.servers[0].comparison.changed_flags["--threads"] == ("8", "3")


def test_a_managers_models_are_told_apart_though_it_gives_them_one_port():
    loads = [
        ready(pid, f"--model {name}.gguf --port 5800", manager_pid=9)
        for pid, name in enumerate("aba", 1)
    ]
    frames = play(*([load] for load in loads))
    assert ids(frames, 1) == ids(frames, 3) != ids(frames, 2)


def test_a_runner_whose_flags_name_no_model_is_known_once_its_name_comes():
    first, second = (ready(pid, f"--port {pid}", "Qwen3", manager_pid=9) for pid in (1, 2))
    before, _, after = play([first], [found(second)], [second])
    assert after.servers[0].id == before.servers[0].id


def test_two_runs_of_the_monitor_agree_on_the_id():
    later = ready(2, "--model Qwen3-14B-Q4_K_M.gguf --port 9931")
    assert ids(play([FIRST]), 1) == ids(play([found(later)]), 2)
