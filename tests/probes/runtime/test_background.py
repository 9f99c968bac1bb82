import queue
import time
from contextlib import closing

from spilltop.probes.runtime.background import Background
from tests.support.llama_server import wait_for


def test_a_hang_shows_as_staleness_an_exception_as_an_error_and_both_pass():
    divisors = queue.SimpleQueue()
    divisors.put(2)
    with closing(Background("test", lambda: 1 / divisors.get(), 0.02)) as source:
        source.wait(5)
        wait_for(lambda: source.stale, "staleness")
        assert (source.newest, source.fresh) == (0.5, None)
        divisors.put(0)
        assert wait_for(lambda: source.error, "the error").startswith("ZeroDivisionError")
        for _ in range(100):
            divisors.put(4)
        assert wait_for(lambda: source.fresh, "recovery") == 0.25
        assert source.error is None


def test_a_source_with_nothing_to_tell_is_read_more_rarely():
    times = []

    def read():
        times.append(time.monotonic())

    with closing(Background("test", read, 0.02, is_empty=lambda value: value is None)):
        wait_for(lambda: len(times) > 3, "four reads")
    assert times[3] - times[0] > 3 * 4 * 0.02
