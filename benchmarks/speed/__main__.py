"""python -m benchmarks.speed: writes diagnosis/speed/fitted.py, and prints the errors."""

from pathlib import Path

from benchmarks.speed import baseline, report
from benchmarks.speed.fit import Fit
from benchmarks.speed.runs import read_runs
from spilltop.diagnosis.speed import fitted

SOURCE = '''\
"""Written by `python -m benchmarks.speed`. Change the model or the data, not this file."""

from spilltop.diagnosis.speed.calibration import Calibration

FITTED = Calibration(
    costs={{
{costs}
    }},
    spreads={{
{spreads}
    }},
    alarm_spreads={alarm_spreads},
    least_alarm_share={least_alarm_share:.3f},
)
'''


def source_of(calibration):
    costs = (f'"{name}": {cost:.3g},' for name, cost in calibration.costs.items())
    spreads = (f'"{name}": ({a:.3f}, {b:.3f}),' for name, (a, b) in calibration.spreads.items())
    return SOURCE.format(
        costs="\n".join(f"        {line}" for line in costs),
        spreads="\n".join(f"        {line}" for line in spreads),
        alarm_spreads=calibration.alarm_spreads,
        least_alarm_share=calibration.least_alarm_share,
    )


def main():
    runs = read_runs()
    fit = Fit(runs)
    Path(fitted.__file__).write_text(source_of(fit.calibration()))
    budgets = report.held_out_budgets(runs, fit)
    simple = baseline.held_out_speeds(runs, fit)
    print("Errors are |predicted / measured - 1|: the median, then the 90th percentile.")
    print(report.speeds_table(budgets, simple), report.fixes_table(budgets, simple), sep="\n\n")


if __name__ == "__main__":
    main()
