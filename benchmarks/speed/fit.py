"""Chooses the costs, then the ranges and the alarm, through the functions that the monitor runs."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from typing import get_args

import numpy as np
from scipy.optimize import least_squares

from spilltop.diagnosis.speed import estimate
from spilltop.diagnosis.speed.budget import joint_spread
from spilltop.diagnosis.speed.calibration import Calibration
from spilltop.diagnosis.speed.description import GpuFamily
from spilltop.diagnosis.speed.model import token_parts

FOLDS = 10

# Where the fit starts, and what holds a cost in place when few runs bear on it.
_FAMILY_PRIORS = {
    "weight_byte": 1.1,
    "unpack": 0.05,
    "flash_cache_byte": 1.5,
    "plain_cache_byte": 4.0,
    "layer_s": 60e-6,
}
GPU_PRIORS = {
    f"{family}.{name}": prior
    for family in get_args(GpuFamily)
    for name, prior in _FAMILY_PRIORS.items()
} | {
    "low_bits.unpack": 0.2,
    "vulkan_float_experts.unpack": 1.0,
    "latent.cache_byte": 1.5,
    "experts.layer_s": 50e-6,
    "recurrent.layer_s": 30e-6,
    "old_build.layer_s": 40e-6,
    "arm_host.layer_s": 300e-6,
    "next_gpu_s": 100e-6,
}
CPU_PRIORS = {
    "cpu.weight_byte": 1.4,
    "cpu.thread_byte_s": 1 / 15e9,
    "cpu.weight_s": 1 / 15e9,
    "cpu.vnni_weight_s": 1 / 30e9,
    "cpu.crossing_s": 100e-6,
}
_PRIOR_WEIGHT = 0.05
_OUTLIER = 0.1
"""A log error beyond this counts for less and less."""
_POOLED_MACHINES = 2
"""A class's range leans on that of all runs, as if they were this many machines of its own."""
_INSIDE_SHARE = 0.8
_CAUGHT_SHARE = 0.96  # A little over the target, since the next machine is not one of these.
SLOWED = 4
_ALARM_SPREADS = (2, 3, 4, 5, 6, 8)
_LEAST_ALARM_SHARES = [percent / 100 for percent in range(26, 42, 2)]


def folds_of(runs):
    """Sets of hardware, dealt out so that each has about as many runs."""
    counts = Counter(name for run in runs for name in run.hardware)
    names = sorted(counts, key=lambda name: (-counts[name], name))
    return [frozenset(names[fold::FOLDS]) for fold in range(FOLDS)]


class Fit:
    def __init__(self, runs):
        self._runs = runs
        self._folds = folds_of(runs)
        self._gpu_terms = {run: _gpu_terms(run) for run in runs if not run.step.cpu}
        self._costs = cache(self._fit_costs)

    def unseen(self, run):
        """The hardware to leave out, so that nothing of this run's is in the fit."""
        return frozenset().union(*(fold for fold in self._folds if fold & run.hardware))

    def calibration(self, without=frozenset()):
        """Ranges and alarm come from errors on hardware that is, in turn, left out of the rest."""
        runs = self._kept(without)
        costs = [self._costs(without | self.unseen(run)) for run in runs]
        errors = np.log(
            [run.tokens_per_s * _seconds(run, c) for run, c in zip(runs, costs, strict=True)]
        )
        found = Calibration(self._costs(without), _spreads(runs, errors), 0, 0)
        return _with_alarm(found, runs, errors)

    def _kept(self, without):
        return [run for run in self._runs if not run.hardware & without]

    def _fit_costs(self, without):
        runs = self._kept(without)
        on_gpus = [run for run in runs if not run.step.cpu]
        terms = np.array([self._gpu_terms[run] for run in on_gpus])
        gpu = solve(GPU_PRIORS, on_gpus, lambda values: terms @ values)
        on_cpus = [run for run in runs if run.step.cpu]

        def seconds(values):
            costs = gpu | dict(zip(CPU_PRIORS, values.tolist(), strict=True))
            return [_seconds(run, costs) for run in on_cpus]

        return gpu | solve(CPU_PRIORS, on_cpus, seconds)


def _seconds(run, costs):
    return sum(sum(side.values()) for side in token_parts(run.step, costs))


def _gpu_terms(run):
    """On GPUs the model is linear, so its time with one cost at 1 and the rest at 0 is a term."""
    nothing = dict.fromkeys(GPU_PRIORS, 0)
    return [_seconds(run, nothing | {name: 1}) for name in GPU_PRIORS]


def _weights(runs):
    """A machine with a hundred runs is worth more than one with a single run, but not a hundred."""
    counts = Counter(run.hardware for run in runs)
    return np.array([counts[run.hardware] ** -0.5 for run in runs])


def solve(priors, runs, seconds):
    start, weights = np.array(list(priors.values())), np.sqrt(_weights(runs))
    speeds = np.array([run.tokens_per_s for run in runs])

    def residuals(logs):
        errors = np.log(speeds * seconds(start * np.exp(logs)))
        damped = errors / (1 + (errors / _OUTLIER) ** 2) ** 0.25
        return np.concatenate([weights * damped, _PRIOR_WEIGHT * logs])

    logs = least_squares(residuals, np.zeros(len(start)), method="lm", ftol=1e-6).x
    return dict(zip(priors, (start * np.exp(logs)).tolist(), strict=True))


def _spreads(runs, errors):
    members = defaultdict(list)
    for index, run in enumerate(runs):
        classify = estimate.cpu_class if run.step.cpu else estimate.gpu_class
        members[classify(run.step)].append(index)
    weights, tail = _weights(runs), (1 - _INSIDE_SHARE) / 2
    spreads = {}
    for name in estimate.GPU_CLASSES + estimate.CPU_CLASSES:
        leaning = weights * _POOLED_MACHINES / weights.sum()
        leaning[members[name]] += weights[members[name]]
        ends = np.quantile(errors, (tail, 1 - tail), weights=leaning, method="inverted_cdf")
        spreads[name] = tuple(ends.tolist())
    return spreads


def _with_alarm(calibration, runs, errors):
    """The rule with the fewest false alarms of those that catch enough slowed runs."""
    doubts = [estimate.doubts_of(run.step, calibration) for run in runs]
    lows = [[joint_spread(kind.values()).low for kind in kinds] for kinds in doubts]
    reached = np.exp(errors)

    def faults(trial):
        shares = np.array([estimate.alarm_share(*pair, trial) for pair in lows])
        missed = max(_CAUGHT_SHARE - np.mean(reached / SLOWED < shares), 0)
        return missed, np.sum(reached < shares), -shares.mean()

    trials = (
        replace(calibration, alarm_spreads=spreads, least_alarm_share=least)
        for spreads in _ALARM_SPREADS
        for least in _LEAST_ALARM_SHARES
    )
    return min(trials, key=faults)
