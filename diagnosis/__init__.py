"""Turns Samples into Frames. Pure: no I/O and no clock, so a replay gives the same Frames."""
