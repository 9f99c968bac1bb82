"""Says which of the measured settings is fastest, and calls no winner within noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from spilltop.diagnosis.memory.settings import Settings

NOISE_SPREADS = 1.5
"""A gap counts past this many times the two spreads together: p is about 0.02 for three runs."""
LEAST_GAIN = 0.03
"""Runs within one process can agree more closely than two processes do."""


@dataclass(frozen=True)
class Workload:
    """The request to tune for. Its two lengths weigh prefill against decode."""

    prompt_tokens: int
    reply_tokens: int


@dataclass(frozen=True)
class Candidate:
    settings: Settings
    threads: int


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    prefill: tuple[float, ...] = ()
    """Tokens a second, in each repetition. Empty, like `decode`, after a failure."""
    decode: tuple[float, ...] = ()
    failure: str = ""
    out_of_memory: bool = False


@dataclass(frozen=True)
class Choice:
    baseline: Trial
    """The first that ran."""
    layout: Trial
    """The batch size and placement to use. It is the baseline unless another beats that."""
    ties: tuple[Trial, ...]
    """Layouts that also beat the baseline, and that `layout` does not beat."""
    thread_baseline: Trial | None
    """What the thread counts were compared with. None if only one was measured."""
    prefill_winner: Trial | None
    """The thread count that beats that in prefill, if any does."""
    decode_winner: Trial | None

    @property
    def prefill_threads(self) -> int:
        return (self.prefill_winner or self.layout).candidate.threads

    @property
    def decode_threads(self) -> int:
        return (self.decode_winner or self.layout).candidate.threads


def choose(trials: Sequence[Trial], workload: Workload) -> Choice | None:
    measured = [trial for trial in pooled(trials) if not trial.failure]
    if not measured:
        return None
    baseline = measured[0]
    threads = baseline.candidate.threads
    layouts = [trial for trial in measured if trial.candidate.threads == threads]
    fastest = _winners(baseline, layouts, lambda trial: requests_per_s(trial, workload))
    # Of those that cannot be told apart, the smallest batch holds up other requests least.
    layout, *ties = sorted(fastest or [baseline], key=lambda t: t.candidate.settings.ubatch)
    varied = [trial for trial in measured if trial.candidate.threads != threads]
    varied_on = {trial.candidate.settings for trial in varied}
    reference = next((trial for trial in layouts if trial.candidate.settings in varied_on), None)
    if reference is None:
        return Choice(baseline, layout, tuple(ties), None, None, None)
    prefill = next(iter(_winners(reference, varied, lambda trial: trial.prefill)), None)
    decode = next(iter(_winners(reference, varied, lambda trial: trial.decode)), None)
    return Choice(baseline, layout, tuple(ties), reference, prefill, decode)


def pooled(trials: Sequence[Trial]) -> list[Trial]:
    """One for each candidate, with the repetitions of all its runs. One failure rules it out."""
    pool: dict[Candidate, Trial] = {}
    for trial in trials:
        earlier = pool.get(trial.candidate)
        if earlier is None or trial.failure:
            pool[trial.candidate] = trial
        elif not earlier.failure:
            prefill, decode = earlier.prefill + trial.prefill, earlier.decode + trial.decode
            pool[trial.candidate] = Trial(trial.candidate, prefill, decode)
    return list(pool.values())


def requests_per_s(trial: Trial, workload: Workload) -> list[float]:
    # Paired in order of speed, which gives the widest spread that the two phases could add up to.
    return [
        1 / (workload.prompt_tokens / prefill + workload.reply_tokens / decode)
        for prefill, decode in zip(sorted(trial.prefill), sorted(trial.decode), strict=True)
    ]


def beats(one: Sequence[float], other: Sequence[float]) -> bool:
    noise = max(NOISE_SPREADS * (stdev(one) + stdev(other)), LEAST_GAIN * fmean(other))
    return fmean(one) - fmean(other) > noise


def _winners(
    reference: Trial, trials: Sequence[Trial], speeds: Callable[[Trial], Sequence[float]]
) -> list[Trial]:
    """The fastest of those that beat the reference, then those that it does not beat in turn."""
    better = [trial for trial in trials if beats(speeds(trial), speeds(reference))]
    better.sort(key=lambda trial: fmean(speeds(trial)), reverse=True)
    return [trial for trial in better if not beats(speeds(better[0]), speeds(trial))]
