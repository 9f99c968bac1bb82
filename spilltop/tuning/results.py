"""The trials and the choice among them, in words and as JSON."""

import shlex
from collections.abc import Sequence
from statistics import fmean, stdev

from spilltop.diagnosis.advice.llama_flags import Flags, arguments
from spilltop.diagnosis.memory.search import flags_for
from spilltop.diagnosis.memory.settings import Settings
from spilltop.diagnosis.memory.shape import Shape
from spilltop.diagnosis.text import speed
from spilltop.tuning.choice import Candidate, Choice, Trial, beats, pooled, requests_per_s
from spilltop.tuning.plan import Plan

_TUNED = ("--n-gpu-layers", "--n-cpu-moe", "--tensor-split", "--ubatch-size", "--batch-size")
_UNSET = Settings(ubatch=0, batch=0)


def layout_flags(shape: Shape, settings: Settings) -> Flags:
    flags = flags_for(shape, _UNSET, settings)
    return {name: str(flags[name]) for name in _TUNED if name in flags}


def server_flags(plan: Plan, given: Flags, choice: Choice) -> Flags:
    """The user's flags, with all that was measured made explicit."""
    settings = choice.layout.candidate.settings
    replaced = {*_TUNED, "--cpu-moe"}
    flags = {name: value for name, value in given.items() if name not in replaced}
    flags["--ctx-size"] = str(settings.context_tokens)
    flags["--flash-attn"] = "on" if settings.flash_attention else "off"
    flags |= layout_flags(plan.shape, settings) | {"--threads": str(choice.decode_threads)}
    if choice.prefill_threads != choice.decode_threads:
        flags["--threads-batch"] = str(choice.prefill_threads)
    return flags


def name_of(shape: Shape, candidate: Candidate) -> str:
    return f"{_layout_name(shape, candidate.settings)} -t {candidate.threads}"


def outcome(trial: Trial) -> str:
    return trial.failure or f"prefill {_spread(trial.prefill)}, decode {_spread(trial.decode)}"


def table(plan: Plan, trials: Sequence[Trial]) -> list[str]:
    rows = [(name_of(plan.shape, trial.candidate), trial) for trial in pooled(trials)]
    width = max(len(name) for name, _ in rows)

    def row(name: str, prefill: str, decode: str, request: str) -> str:
        return f"{name:{width}}  {prefill:>14}  {decode:>14}  {request:>8}"

    lines = [row("", "prefill tok/s", "decode tok/s", "request")]
    for name, trial in rows:
        if trial.failure:
            lines.append(f"{name:{width}}  {trial.failure}")
        else:
            request_s = 1 / fmean(requests_per_s(trial, plan.workload))
            lines.append(
                row(name, _spread(trial.prefill), _spread(trial.decode), f"{speed(request_s)} s")
            )
    return lines


def conclusions(plan: Plan, trials: Sequence[Trial], choice: Choice) -> list[str]:
    def name(trial: Trial) -> str:
        return _layout_name(plan.shape, trial.candidate.settings)

    best, baseline = choice.layout, choice.baseline
    if best != baseline:
        prefill = _change(best.prefill, baseline.prefill)
        decode = _change(best.decode, baseline.decode)
        lines = [f"{name(best)} beats {name(baseline)}: prefill {prefill}, decode {decode}."]
        lines += [f"{name(tie)} is within noise of it." for tie in choice.ties]
    elif len({trial.candidate.settings for trial in trials if not trial.failure}) > 1:
        lines = [f"No winner: nothing beats {name(baseline)} by more than the noise."]
    else:
        lines = [f"No winner: no other batch size or placement than {name(baseline)} was measured."]
    if reference := choice.thread_baseline:
        usual = f"-t {reference.candidate.threads}"
        if winner := choice.prefill_winner:
            gain = _change(winner.prefill, reference.prefill)
            lines.append(f"-tb {winner.candidate.threads} beats {usual} in prefill: {gain}.")
        if winner := choice.decode_winner:
            gain = _change(winner.decode, reference.decode)
            lines.append(f"-t {winner.candidate.threads} beats {usual} in decode: {gain}.")
        if not (choice.prefill_winner or choice.decode_winner):
            lines.append(f"No thread count beats {usual} by more than the noise.")
    return lines


def trials_as_json(shape: Shape, trials: Sequence[Trial]) -> list[dict[str, object]]:
    return [
        {
            "flags": layout_flags(shape, trial.candidate.settings)
            | {"--threads": str(trial.candidate.threads)},
            "prefill_tokens_per_s": trial.prefill,
            "decode_tokens_per_s": trial.decode,
            "failure": trial.failure or None,
        }
        for trial in pooled(trials)
    ]


def _layout_name(shape: Shape, settings: Settings) -> str:
    flags = layout_flags(shape, settings)
    del flags["--batch-size"]  # it follows -ub, and the row has to fit 80 columns
    return shlex.join(arguments(flags))


def _spread(speeds: Sequence[float]) -> str:
    return f"{speed(fmean(speeds))} ±{stdev(speeds) / fmean(speeds):.0%}"


def _change(new: Sequence[float], old: Sequence[float]) -> str:
    if not (beats(new, old) or beats(old, new)):
        return "within noise"
    ratio = fmean(new) / fmean(old)
    return f"×{ratio:.1f}" if ratio >= 2 else f"{ratio - 1:+.0%}"
