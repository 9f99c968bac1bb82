"""The results in Markdown, fit to paste in public."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gpu_check.comparisons import Comparison
from gpu_check.scenes import Step
from spilltop.output.redaction import prose, table_row


@dataclass
class Result:
    scene: str
    steps: list[Step] = field(default_factory=list)
    failure: str | None = "not played"
    """Why it did not run to its end."""
    seconds: float = 0


def passed(results: Sequence[Result]) -> bool:
    counts = _counts(results)
    return bool(counts["match"]) and not counts["MISMATCH"] and not _unfinished(results)


def summary(results: Sequence[Result]) -> str:
    counts, unfinished = _counts(results), _unfinished(results)
    return (
        f"{'PASSED' if passed(results) else 'FAILED'}: {counts['match']} matched, "
        f"{counts['MISMATCH']} did not, and {counts['not made']} could not be compared. "
        f"{len(results) - unfinished} of {len(results)} scenes ran to the end."
    )


def markdown(facts: dict[str, str], results: Sequence[Result], simulated: bool) -> str:
    lines = ["# spilltop's GPU check", ""]
    if simulated:
        lines += ["**A rehearsal: the card and all of its meters are simulated.**", ""]
    lines += [summary(results), "", *(f"- {name}: {prose(text)}" for name, text in facts.items())]
    mismatches = [
        comparison._replace(subject=f"{result.scene}, {step.title}: {comparison.subject}")
        for result in results
        for step in result.steps
        for comparison in step.comparisons
        if comparison.outcome == "MISMATCH"
    ]
    if mismatches:
        lines += ["", "## Mismatches", *_table(mismatches)]
    for result in results:
        lines += ["", f"## Scene: {result.scene} ({result.seconds:.0f} s)"]
        if result.failure:
            lines += ["", f"**Unfinished:** {prose(result.failure)}"]
        for step in result.steps:
            lines += ["", f"### {prose(step.title)}", *_table(step.comparisons)]
    return "\n".join(lines) + "\n"


def _table(comparisons: Sequence[Comparison]) -> Iterator[str]:
    yield from ("", "| | spilltop | real | rule | outcome |", "|---|---|---|---|---|")
    for comparison in comparisons:
        yield table_row([prose(cell) for cell in comparison])


def _counts(results: Sequence[Result]) -> Counter[str]:
    steps = (step for result in results for step in result.steps)
    return Counter(comparison.outcome for step in steps for comparison in step.comparisons)


def _unfinished(results: Sequence[Result]) -> int:
    return sum(result.failure is not None for result in results)
