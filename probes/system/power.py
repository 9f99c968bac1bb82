"""How the machine saves power: the CPU's clock, PCIe links, and sleep."""

import re
import sys
import time

from spilltop.probes.readings.system import CpuClock
from spilltop.probes.runtime.files import read_int, read_text


def read_cpu_clock(root: str = "") -> CpuClock | None:
    folder = f"{root}/sys/devices/system/cpu/cpu0/cpufreq"
    if not (governor := read_text(f"{folder}/scaling_governor").strip()):
        return None

    def mhz(name: str) -> int | None:
        return (read_int(f"{folder}/{name}_freq") or 0) // 1000 or None

    driver = read_text(f"{folder}/scaling_driver").strip()
    preference = read_text(f"{folder}/energy_performance_preference").strip() or None
    return CpuClock(governor, driver, preference, mhz("scaling_max"), mhz("cpuinfo_max"))


def read_aspm_policy(root: str = "") -> str | None:
    chosen = re.search(r"\[(\w+)]", read_text(f"{root}/sys/module/pcie_aspm/parameters/policy"))
    return chosen[1] if chosen else None


def read_suspended_s() -> float | None:
    """One of these clocks stops in sleep, and the other does not."""
    if sys.platform != "linux":
        return None
    return float(round(time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()))
