import pytest

from benchmarks.speed.fit import Fit
from benchmarks.speed.runs import read_runs
from spilltop.diagnosis.speed.fitted import FITTED


@pytest.fixture(scope="module")
def runs():
    return read_runs()


def test_the_committed_constants_are_what_the_fit_gives(runs):
    found = Fit(runs).calibration()
    assert found.costs == pytest.approx(FITTED.costs, rel=0.02), "run python -m benchmarks.speed"
    assert found.spreads == {
        name: pytest.approx(spread, abs=0.01) for name, spread in FITTED.spreads.items()
    }
    assert found.alarm_spreads == FITTED.alarm_spreads
    assert found.least_alarm_share == FITTED.least_alarm_share


def test_each_run_is_left_out_with_all_of_its_hardware(runs):
    fit = Fit(runs)
    assert all(run.hardware and run.hardware <= fit.unseen(run) for run in runs)
