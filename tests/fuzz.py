"""Runs every property test on fresh random inputs, for far longer than the suite does.

python -m tests.fuzz [SECONDS] [pytest's options, such as -k gguf]
"""

import argparse
import sys
import time

import pytest

from tests.support.programs import ROOT

EXAMPLES_PER_ROUND = 200


class Fuzzer:
    """A pytest plugin that shares the time evenly among the properties."""

    def __init__(self, duration_s):
        self._duration_s = duration_s

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item):
        import hypothesis  # only now, as pytest wants to be the first to import its plugins

        test = item.function
        # Hypothesis offers no public way to overrule the settings that a test has chosen.
        test._hypothesis_internal_use_settings = hypothesis.settings(
            test._hypothesis_internal_use_settings,
            derandomize=False,
            max_examples=EXAMPLES_PER_ROUND,
            print_blob=True,
        )
        end_at = time.monotonic() + self._duration_s / len(item.session.items)
        while time.monotonic() < end_at:
            item.runtest()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("seconds", type=float, nargs="?", default=240, help="default: 240")
    args, options = parser.parse_known_args()
    chosen = [str(ROOT / "tests"), "--ignore", str(ROOT / "tests/live"), "-m", "hypothesis"]
    return pytest.main([*chosen, *options], plugins=[Fuzzer(args.seconds)])


if __name__ == "__main__":
    sys.exit(main())
