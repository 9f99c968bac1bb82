"""Runs the rules, debounces their answers and tells causes from symptoms."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from spilltop.diagnosis.advice.dialect import advise
from spilltop.diagnosis.advice.old_builds import for_build
from spilltop.diagnosis.frame.finding import SEVERITY_RANK, Finding
from spilltop.diagnosis.rules.base import Answer, CannotTell, Clear, Firing, Rule
from spilltop.diagnosis.rules.case import Case

RAISE_AFTER_S = 1.5  # two ticks running, on top of the rule's own window
CLEAR_AFTER_S = 3.5


@dataclass
class _Watch:
    rule: Rule
    answer: Answer = None
    finding: Finding | None = None
    disagreed_s: float = 0.0
    """How long the answers have contradicted the finding's severity, or its absence."""


class RuleRunner:
    def __init__(self, rules: Sequence[Rule], raise_after_s: float = RAISE_AFTER_S) -> None:
        self._watches = [_Watch(rule) for rule in rules]
        self._raise_after_s = raise_after_s

    def update(self, case: Case, time: float, *, working: bool) -> tuple[Finding, ...]:
        for watch in self._watches:
            self._debounce(watch, watch.rule.judge(case), case, time, working)
        raised = {watch.rule.id: watch.finding for watch in self._watches if watch.finding}
        return ranked(
            [
                replace(watch.finding, caused_by=_cause(watch.rule, raised))
                for watch in self._watches
                if watch.finding
            ]
        )

    def label(self, finding: Finding) -> str:
        return next(watch.rule.label for watch in self._watches if watch.rule.id == finding.id)

    @property
    def checked(self) -> tuple[str, ...]:
        return tuple(
            watch.rule.id
            for watch in self._watches
            if isinstance(watch.answer, Clear) and not watch.finding
        )

    @property
    def unchecked(self) -> dict[str, str]:
        return {
            watch.rule.id: watch.answer.reason
            for watch in self._watches
            if isinstance(watch.answer, CannotTell) and not watch.finding
        }

    def _debounce(
        self, watch: _Watch, answer: Answer, case: Case, time: float, working: bool
    ) -> None:
        firing = answer if isinstance(answer, Firing) else None
        rise = _rank(firing) - _rank(watch.finding)
        if not rise:
            watch.disagreed_s = 0.0
            if firing and firing != watch.answer:
                watch.finding = _finding(watch, firing, case, time)
        elif working or not isinstance(answer, CannotTell):  # idleness proves nothing
            watch.disagreed_s += case.now.duration_s
            wait_s = self._raise_after_s if rise > 0 else CLEAR_AFTER_S
            if (firing and watch.rule.immediate) or watch.disagreed_s >= wait_s:
                watch.finding = _finding(watch, firing, case, time) if firing else None
                watch.disagreed_s = 0.0
        watch.answer = answer


def ranked(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """Root causes first, each counting as gravely as its gravest symptom. Ties keep their order."""

    def gravity(finding: Finding) -> int:
        symptoms = (f for f in findings if f.caused_by == finding.id and f.pid == finding.pid)
        return max(SEVERITY_RANK[f.severity] for f in (finding, *symptoms))

    return tuple(sorted(findings, key=lambda f: (f.caused_by is not None, -gravity(f))))


def _rank(fault: Firing | Finding | None) -> int:
    return SEVERITY_RANK[fault.severity] if fault else -1


def _finding(watch: _Watch, firing: Firing, case: Case, time: float) -> Finding:
    launch = case.server.launch
    fixes = for_build(firing.fixes, case.server.props.version)
    fix, fix_flags = advise(fixes, launch, case.footprint.settings.slots)
    return Finding(
        id=watch.rule.id,
        severity=firing.severity,
        pid=launch.pid,
        title=firing.title,
        evidence=firing.evidence,
        fix=fix,
        fix_flags=fix_flags,
        raised_time=watch.finding.raised_time if watch.finding else time,
    )


def _cause(rule: Rule, raised: dict[str, Finding]) -> str | None:
    """A mere note never hides a warning: if it is the best this machine can do, it is no cause."""
    is_note = raised[rule.id].severity == "info"
    return next(
        (
            cause
            for cause in rule.symptom_of
            if cause in raised and (is_note or raised[cause].severity != "info")
        ),
        None,
    )
