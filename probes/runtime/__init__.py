"""What every probe runs on: threads, child processes, small reads and privileges."""
