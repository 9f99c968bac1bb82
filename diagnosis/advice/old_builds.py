"""Puts a fix into the flags that an older llama-server knows."""

import re
from collections.abc import Iterable

from spilltop.diagnosis.rules.base import Fix

# The first build with each flag, roughly.
_FIRST_BUILDS = {"--kv-unified": 5912, "--cache-ram": 6721}
_N_CPU_MOE_BUILD = 6089
_FLASH_ATTN_VALUE_BUILD = 6325
_KV_OFFLOAD_BUILD = 7380
# A build from a shallow clone calls itself b1, however new it is.
_NUMBER = re.compile(r"b([1-9][0-9]{3})\b")


def for_build(fixes: Iterable[Fix], version: str | None) -> list[Fix]:
    number = _NUMBER.match(version or "")
    if number is None:
        return list(fixes)
    return [known for fix in fixes if (known := _rewritten(fix, int(number[1])))]


def experts_on_cpu(layers: int) -> str:
    """The --override-tensor that does what --n-cpu-moe does."""
    return rf"blk\.({_numbers_under(layers)})\.ffn_.*_exps=CPU"


def _rewritten(fix: Fix, build: int) -> Fix | None:
    flags, text = dict(fix.flags), fix.text
    if any(build < _FIRST_BUILDS.get(name, 0) for name in flags):
        return None
    if build < _N_CPU_MOE_BUILD and (layers := flags.pop("--n-cpu-moe", None)):
        flags["-ot"] = experts_on_cpu(int(layers))
    if build < _FLASH_ATTN_VALUE_BUILD and "--flash-attn" in flags:
        if flags.pop("--flash-attn") == "on":
            flags["--flash-attn"] = ""
        else:
            text = f"without -fa {text}"
    if build < _KV_OFFLOAD_BUILD:
        flags.pop("--kv-offload", None)  # The text says to remove its opposite.
    return Fix(text, flags)


def _numbers_under(count: int) -> str:
    """As a regular expression."""
    tens = range(0, count, 10)
    return "|".join(f"{start // 10 or ''}[0-{min(count - start - 1, 9)}]" for start in tens)
