"""Rules that hold the speed against what it should be."""

MODULES = (
    "deep_context",
    "slower_than_expected",
    "layer_split",
)
