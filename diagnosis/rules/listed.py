"""Every rule. Each folder lists its own, in the order that breaks a tie for the verdict."""

from importlib import import_module
from types import ModuleType

from spilltop.diagnosis.rules import cpu, gpu, history, memory, requests, speed
from spilltop.diagnosis.rules.base import Rule


def rules_in(*folders: ModuleType) -> tuple[Rule, ...]:
    return tuple(
        import_module(f"{folder.__name__}.{name}").RULE
        for folder in folders
        for name in folder.MODULES
    )


RULES = rules_in(memory, gpu, cpu, requests, history, speed)
