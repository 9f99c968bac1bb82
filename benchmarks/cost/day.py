"""Memory over a simulated day."""

import sys
import time

from benchmarks.cost import busy_hours
from benchmarks.cost.results import Result, Target, table
from benchmarks.cost.rig import Rig

HOURS = 24
FULL_AFTER_HOURS = 6  # the last thing to fill is the screen's list of 200 findings
MOST_GROWTH_MIB = 1.0


def measure(rig: Rig, length: float) -> Result:
    hours = max(round(HOURS * length), FULL_AFTER_HOURS + 1)
    log = rig.folder / "rss"
    with rig.pane([sys.executable, "-m", busy_hours.__name__, hours, log]) as pane:
        while "ENDED" not in (picture := pane.text()):
            assert pane.ask("pane_dead") == "0", picture
            time.sleep(1)
    rss_mib = list(map(float, log.read_text().split()))
    shown = sorted({0, 1, 2, FULL_AFTER_HOURS, hours // 2, hours})
    sizes = [f"{rss_mib[hour]:.1f} MiB" for hour in shown]
    growth_mib = rss_mib[-1] - rss_mib[FULL_AFTER_HOURS]
    target = Target(
        f"Memory over {hours} hours",
        "flat",
        f"{growth_mib:+.1f} MiB after hour {FULL_AFTER_HOURS}",
        growth_mib <= MOST_GROWTH_MIB,
    )
    return Result(table(("Hour", *map(str, shown)), [("RSS", *sizes)]), [target])
