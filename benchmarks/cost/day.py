"""Memory over a simulated day."""

import subprocess
import sys

from benchmarks.cost.results import Result, Target, table
from benchmarks.cost.rig import Rig
from tests.support.programs import ROOT

HOURS = 24
FULL_AFTER_HOURS = 2  # the screen's history and the rewind buffer each hold one
MOST_GROWTH_MIB = 1.0


def measure(_: Rig, length: float) -> Result:
    hours = max(round(HOURS * length), FULL_AFTER_HOURS + 1)
    # A process of its own, whose heap has no room left over from the other parts.
    command = [sys.executable, "-m", "benchmarks.cost.busy_hours", str(hours)]
    rss_mib = list(map(float, subprocess.check_output(command, cwd=ROOT).split()))
    shown = sorted({1, FULL_AFTER_HOURS, hours // 2, hours})
    added = [f"{rss_mib[hour] - rss_mib[0]:+.1f} MiB" for hour in shown]
    growth_mib = rss_mib[-1] - rss_mib[FULL_AFTER_HOURS]
    target = Target(
        f"Memory over {hours} hours",
        "flat",
        f"{growth_mib:+.1f} MiB after hour {FULL_AFTER_HOURS}",
        growth_mib <= MOST_GROWTH_MIB,
    )
    return Result(table(("Hour", *map(str, shown)), [("RSS since the start", *added)]), [target])
