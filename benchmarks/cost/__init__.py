"""What the monitor costs, against its targets. See docs/performance.md."""
