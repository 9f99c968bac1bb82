"""What a part of the benchmark found, as Markdown."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Target(NamedTuple):
    subject: str
    wanted: str
    measured: str
    met: bool | None
    """None where the noise is too large to tell."""

    def cells(self) -> tuple[str, ...]:
        verdict = {True: "yes", False: "**no**", None: "within noise"}[self.met]
        return self.subject, self.wanted, self.measured, verdict


class Result(NamedTuple):
    details: str
    targets: list[Target]


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)
