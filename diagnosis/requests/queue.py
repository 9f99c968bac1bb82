"""Proof of a wait for a slot that needs no /metrics.

A request draws its id on arrival, from a counter that every batch and every poll advances too. So
an id that trails the steps of the requests before it arrived while they still ran.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Stretch(NamedTuple):
    """A prefill or a decode, with the ids that it used up at least."""

    task: int
    steps: int
    seconds: float


def waited_s(task: int, ahead: Sequence[Stretch]) -> float:
    """`ahead` is what its slot did before it without a pause, oldest first."""
    counter, waited = 0, 0.0
    for stretch in ahead:
        counter = max(counter, stretch.task) + stretch.steps
        if counter > task:
            waited += stretch.seconds * min((counter - task) / max(stretch.steps, 1), 1)
    return waited
