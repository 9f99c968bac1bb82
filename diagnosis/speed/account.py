"""Accounts for a token's time: the expected parts, then what took the rest."""

from collections.abc import Sequence

from spilltop.diagnosis.activity.moment import Moment, Window
from spilltop.diagnosis.frame.finding import Finding
from spilltop.diagnosis.frame.speed import Speed, TokenPart
from spilltop.diagnosis.speed.budget import TokenBudget
from spilltop.diagnosis.speed.decode import DecodeSpeed


def account(speed: DecodeSpeed, decode: Window, findings: Sequence[Finding]) -> Speed:
    measured, budget = speed.measured, speed.budget
    depth = measured.depth_tokens if measured and measured.depth_is_known else None
    if budget is None:
        return Speed(_rounded(speed.measured_tokens_per_s), depth_tokens=depth)
    as_it_is = budget.tokens_per_s if speed.gap_share else speed.tokens_per_s
    reachable = (as_it_is, *(finding.predicted_tokens_per_s for finding in findings))
    return Speed(
        measured_tokens_per_s=_rounded(speed.measured_tokens_per_s),
        expected_tokens_per_s=_rounded(budget.tokens_per_s),
        expected_low_tokens_per_s=_rounded((speed.at_deepest or budget).low_tokens_per_s),
        expected_high_tokens_per_s=_rounded(budget.high_tokens_per_s),
        best_tokens_per_s=_rounded(max(filter(None, reachable))),
        depth_tokens=depth,
        budget_s={
            part: round(s, 6) for part, s in _parts_s(speed, budget, decode).items() if s > 0
        },
    )


def _parts_s(speed: DecodeSpeed, budget: TokenBudget, decode: Window) -> dict[TokenPart, float]:
    """They add up to the measured time. A miss within the range is the model's, and is spread."""
    token_s = 1 / (speed.measured_tokens_per_s or budget.tokens_per_s)
    parts_s = dict(budget.parts_s)
    if not speed.gap_share:
        return {part: s * token_s / budget.seconds for part, s in parts_s.items()}
    left_s = token_s - budget.seconds
    parts_s["paging"] = min((decode.median(_paging_share) or 0) * token_s, left_s)
    left_s -= parts_s["paging"]
    parts_s["waiting"] = min((decode.median(_waiting_share) or 0) * token_s, left_s)
    parts_s["unexplained"] = left_s - parts_s["waiting"]
    return parts_s


def _paging_share(moment: Moment) -> float:
    """One thread that waits for a page holds up the others, so `some` is the measure."""
    stalls = (moment.pressure.get(resource) for resource in ("memory", "io"))
    faulting = bool(moment.cpu.major_faults_per_s)
    return max((stall.some_percent or 0) / 100 if stall and faulting else 0 for stall in stalls)


def _waiting_share(moment: Moment) -> float:
    waiting, running = moment.cpu.cpus_waiting or 0, moment.cpu.cpus_used or 0
    return max(waiting / (waiting + running) if waiting else 0, moment.throttled_share or 0)


def _rounded(tokens_per_s: float | None) -> float | None:
    return tokens_per_s and round(tokens_per_s, 2)
