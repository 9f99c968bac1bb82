"""Turns a rule's fixes into what a finding says, in the dialect of the server at hand."""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from spilltop.diagnosis.advice.dialects.neutral import Dialect, Spelling
from spilltop.diagnosis.advice.fix import Fix
from spilltop.diagnosis.text import speed

CHOICES_SHOWN = 2


class Advice(NamedTuple):
    """Words for the best choices, and the data of the first. See Finding."""

    words: str
    flags: tuple[str, ...]
    remove: tuple[str, ...]
    env: dict[str, str | None]
    predicted_tokens_per_s: float | None


def advise(fixes: Iterable[Fix], dialect: Dialect, tokens_per_s: float | None = None) -> Advice:
    choices = list(islice(_possible(fixes, dialect), CHOICES_SHOWN))
    choices = choices or [Fix("no setting of this server changes it")]
    spellings = [_spelt(fix, dialect) for fix in choices]
    words = "; or ".join(
        _words(fix, spelling, dialect) + _gain(tokens_per_s, fix)
        for fix, spelling in zip(choices, spellings, strict=True)
    )
    if places := dialect.where_to_set(spellings):
        words += f" ({'; '.join(places)})"
    first, spelling = choices[0], spellings[0]
    flags = (
        (spelling.options, first.remove) if dialect.launch.traits.takes_llama_flags else ((), ())
    )
    return Advice(words, *flags, dict(spelling.env), first.predicted_tokens_per_s)


def _possible(fixes: Iterable[Fix], dialect: Dialect) -> Iterator[Fix]:
    for fix in fixes:
        if adapted := dialect.adapt(fix):
            yield adapted
        elif fix.step:
            yield Fix(fix.text, step=fix.step, predicted_tokens_per_s=fix.predicted_tokens_per_s)


def _spelt(fix: Fix, dialect: Dialect) -> Spelling:
    spelling = dialect.spell({name: str(value) for name, value in fix.flags.items()})
    return replace(spelling, env={**fix.env, **spelling.env})


def _words(fix: Fix, spelling: Spelling, dialect: Dialect) -> str:
    env = spelling.env
    variables = (f"{name}={shlex.quote(value)}" for name, value in env.items() if value is not None)
    settings = " ".join([*variables, *map(shlex.quote, spelling.options)])
    gone = {
        "remove": [_old_setting(flag, fix, dialect) for flag in fix.remove],
        "unset": [name for name, value in env.items() if value is None],
    }
    removals = ", ".join(f"{verb} {' and '.join(names)}" for verb, names in gone.items() if names)
    if fix.step:
        words = _joined(": ", _joined(" with ", fix.step, settings), fix.text)
    elif removals and not settings:
        words, removals = _joined(", which ", removals, fix.text), ""
    else:
        words = _joined(" ", settings, fix.text)
    if removals:
        words += f" ({removals})"
    return f"{words} `{fix.command}`" if words and fix.command else words or fix.command


def _gain(tokens_per_s: float | None, fix: Fix) -> str:
    if not (after := fix.predicted_tokens_per_s):
        return ""
    rough = f"about {after:.{0 if after >= 10 else 1}f} tok/s"
    return f": {speed(tokens_per_s)} → {rough}" if tokens_per_s else f": {rough}"


def _old_setting(flag: str, fix: Fix, dialect: Dialect) -> str:
    """With its value, where that tells it from the one that the fix sets."""
    value = dialect.launch.flags.get(flag, "") if flag in fix.flags else ""
    return _joined(" ", dialect.name(flag), value and shlex.quote(value))


def _joined(between: str, *parts: str) -> str:
    return between.join(filter(None, parts))
