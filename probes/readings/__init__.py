"""The types that a Sample is made of. They are also the recording format: see docs/formats.md.

None always means unknown, never zero. Counters are cumulative. A field that ends in `_at` is a
time on the monitor's monotonic clock, in seconds.
"""
