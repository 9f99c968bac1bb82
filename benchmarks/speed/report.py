"""The errors on hardware that was left out of the costs, the ranges and the alarm alike."""

from collections import defaultdict
from functools import cache
from itertools import permutations

import numpy as np

from benchmarks.speed.fit import SLOWED
from spilltop.diagnosis.speed.budget import predict
from spilltop.diagnosis.speed.estimate import (
    CPU_CLASSES,
    GPU_CLASSES,
    cpu_class,
    gpu_class,
    token_budget,
)

WORTHWHILE_GAIN = 1.1


def held_out_budgets(runs, fit):
    calibration = cache(fit.calibration)
    return {run: token_budget(run.step, calibration(fit.unseen(run))) for run in runs}


def speeds_table(budgets, baseline):
    on_gpus = [run for run in budgets if not run.step.cpu]
    on_cpus = [run for run in budgets if run.step.cpu]
    classes = {
        "Wholly on GPUs": on_gpus,
        **{f"- {c}": [run for run in on_gpus if gpu_class(run.step) == c] for c in GPU_CLASSES},
        "Using the CPU": on_cpus,
        **{f"- {c}": [run for run in on_cpus if cpu_class(run.step) == c] for c in CPU_CLASSES},
        "All": list(budgets),
    }
    rows = []
    for name, runs in classes.items():
        measured = np.array([run.tokens_per_s for run in runs])
        expected, low, high, alarm = (
            np.array([getattr(budgets[run], f"{which}tokens_per_s") for run in runs])
            for which in ("", "low_", "high_", "alarm_")
        )
        rows.append(
            (
                name,
                len(runs),
                _errors(expected, measured),
                _errors([baseline[run] for run in runs], measured),
                f"{np.median(low / expected):.2f}-{np.median(high / expected):.2f}",
                f"{np.mean((low <= measured) & (measured <= high)):.0%}",
                f"{np.mean(measured < alarm):.1%}",
                f"{np.mean(measured / SLOWED < alarm):.1%}",
            )
        )
    head = ("Class", "Runs", "Error", "Baseline", "Range", "Inside", "Alarms", "At quarter speed")
    return _table(head, rows)


def fixes_table(budgets, baseline):
    """Of each pair of runs that differ in one setting, the faster is predicted from the slower."""
    groups, pairs = defaultdict(list), defaultdict(list)
    for run in budgets:
        if run.row["group"]:
            groups[run.row["group"]].append(run)
    for group, runs in groups.items():
        for before, after in permutations(runs, 2):
            gain = baseline[after] / baseline[before]
            if gain >= WORTHWHILE_GAIN:
                predicted = predict(before.tokens_per_s, budgets[before], budgets[after])
                pair = (predicted, before.tokens_per_s * gain, after.tokens_per_s)
                pairs[group.partition("vary=")[2]].append(pair)
    pairs["All"] = [pair for found in pairs.values() for pair in found]
    rows = []
    for change, found in pairs.items():
        predicted, scaled, measured = np.array(found).T
        rows.append((change, len(found), _errors(predicted, measured), _errors(scaled, measured)))
    return _table(("Changed", "Pairs", "Error", "Baseline"), rows)


def _errors(predicted, measured):
    median, ninetieth = np.quantile(abs(predicted / measured - 1), (0.5, 0.9))
    return f"{median:.1%} ({ninetieth:.0%})"


def _table(head, rows):
    lines = (head, ["---"] * len(head), *rows)
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
