"""Puts a fix into the flags that an older llama-server knows."""

import re
from dataclasses import replace

from spilltop.diagnosis.advice.fix import Fix

LOCKED_WEIGHTS = {"--load-mode": "mmap+mlock"}

# The first build with each flag, roughly.
_FIRST_BUILDS = {"--kv-unified": 5912, "--cache-ram": 6721}
_N_CPU_MOE_BUILD = 6089
_FLASH_ATTN_VALUE_BUILD = 6325
_KV_OFFLOAD_BUILD = 7380
_LOAD_MODE_BUILD = 10300
# A build from a shallow clone calls itself b1, however new it is.
_NUMBER = re.compile(r"b([1-9][0-9]{3,4})\b")


def for_build(fix: Fix, version: str | None) -> Fix | None:
    """None if the build has no way to carry it out."""
    if number := _NUMBER.match(version or ""):
        return _rewritten(fix, int(number[1]))
    if fix.flags == LOCKED_WEIGHTS:
        return replace(fix, text=f"{fix.text} (--mlock in older builds)")
    return fix


def experts_on_cpu(layers: int) -> str:
    """The --override-tensor that does what --n-cpu-moe does."""
    return rf"blk\.({_numbers_under(layers)})\.ffn_.*_exps=CPU"


def _rewritten(fix: Fix, build: int) -> Fix | None:
    flags, remove = dict(fix.flags), fix.remove
    if any(build < _FIRST_BUILDS.get(name, 0) for name in flags):
        return None
    if build < _N_CPU_MOE_BUILD and (layers := flags.pop("--n-cpu-moe", None)):
        flags["--override-tensor"] = experts_on_cpu(int(layers))
    if build < _FLASH_ATTN_VALUE_BUILD and "--flash-attn" in flags:
        if flags.pop("--flash-attn") == "on":
            flags["--flash-attn"] = ""
        else:
            remove += ("--flash-attn",)
    if build < _KV_OFFLOAD_BUILD:
        flags.pop("--kv-offload", None)  # The fix removes its opposite too.
    if build < _LOAD_MODE_BUILD and flags == LOCKED_WEIGHTS:
        flags = {"--mlock": ""}
    return replace(fix, flags=flags, remove=remove)


def _numbers_under(count: int) -> str:
    """As a regular expression."""
    tens = range(0, count, 10)
    return "|".join(f"{start // 10 or ''}[0-{min(count - start - 1, 9)}]" for start in tens)
