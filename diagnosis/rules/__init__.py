"""Every rule. Each folder lists its own, in the order that breaks a tie for the verdict."""

from importlib import import_module

from spilltop.diagnosis.rules import cpu, gpu, memory, requests, speed
from spilltop.diagnosis.rules.base import Rule

RULES: tuple[Rule, ...] = tuple(
    import_module(f"{folder.__name__}.{name}").RULE
    for folder in (memory, gpu, cpu, requests, speed)
    for name in folder.MODULES
)
