"""Rules that hold the speed against what it should be."""

MODULES: tuple[str, ...] = ()
