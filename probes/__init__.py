"""All reading of the outside world, one source per file. The result is a raw, frozen Sample."""
