import pytest

from tests.support.past import Served


def compared(scene):
    return scene.frame.servers[0].comparison


def test_a_remembered_run_is_the_before():
    old = Served({"--threads": "8", "--port": "1"}).serve(decode=40).run
    comparison = compared(Served({"--threads": "2"}, past=(old,), days=1).serve(decode=20))
    assert comparison.changed_flags == {"--threads": ("8", "2")}
    speeds = comparison.decode_tokens_per_s
    assert (speeds.before, speeds.after) == pytest.approx((40, 20), rel=0.02)
    assert comparison.like_depth


def test_another_quant_is_a_change_of_the_same_server():
    old = Served(model="m-Q8_0").serve().run
    comparison = compared(Served(model="m-Q4_K_M", past=(old,), days=1))
    assert comparison.changed_flags == {"--model": ("/m-Q8_0.gguf", "/m-Q4_K_M.gguf")}


@pytest.mark.parametrize(
    "now",
    [{"days": 1}, {"days": 1, "model": "other"}, {"days": 0, "version": "b200"}],
    ids=["nothing changed", "another server", "the same process"],
)
def test_there_is_not_always_a_before(now):
    assert compared(Served(past=(Served().serve().run,), **now)) is None
