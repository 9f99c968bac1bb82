"""One file for each way to spell settings. A kind's traits name the one that it speaks."""

from importlib import import_module

from spilltop.diagnosis.advice.dialects.neutral import Dialect
from spilltop.probes.readings.sample import Server


def dialect_of(server: Server, slots: int) -> Dialect:
    module = import_module(f"{__name__}.{server.launch.traits.dialect}")
    dialect: type[Dialect] = module.DIALECT
    return dialect(server, slots)
