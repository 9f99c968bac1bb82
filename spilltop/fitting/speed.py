"""How fast this machine should decode with the settings that `fit` proposes."""

import math
import os
from collections.abc import Sequence

from msgspec import Struct

from spilltop.diagnosis.memory.forecast import Layout
from spilltop.diagnosis.speed.setup import Missing, Setup
from spilltop.fitting.question import Question
from spilltop.probes.readings.gpu import Gpu
from spilltop.probes.system.cores import read_cores
from spilltop.probes.system.host import HostProbe

_SAME_SIZE = 0.1  # A card's own figure is a little under the one that it is sold by.


class Expected(Struct, frozen=True):
    depth_tokens: int
    expected_tokens_per_s: float
    expected_low_tokens_per_s: float
    expected_high_tokens_per_s: float


def expected_speeds(
    question: Question, layout: Layout | None, gpus: Sequence[Gpu]
) -> tuple[Expected, ...] | Missing:
    """Of one request: with an empty context, and with a full one."""
    if layout is None:
        return Missing("a placement that fits")
    if question.vram and not _are_these(question.vram, gpus):
        return Missing("the card: --vram describes none that is here")
    host, cores = HostProbe().read(), read_cores(os.getpid())
    setup = Setup(layout.split, layout.settings, host, tuple(gpus), question.flags, cores)
    speeds = []
    for depth in (0, layout.settings.slot_context_tokens or 0):
        budget = setup.budget(depth)
        if isinstance(budget, Missing):
            return budget
        rates = (budget.tokens_per_s, budget.low_tokens_per_s, budget.high_tokens_per_s)
        speeds.append(Expected(depth, *(round(rate, 3) for rate in rates)))
    return tuple(speeds)


def _are_these(sizes: Sequence[int], gpus: Sequence[Gpu]) -> bool:
    return len(sizes) == len(gpus) and all(
        math.isclose(size, gpu.vram_total_bytes or 0, rel_tol=_SAME_SIZE)
        for size, gpu in zip(sizes, gpus, strict=True)
    )
