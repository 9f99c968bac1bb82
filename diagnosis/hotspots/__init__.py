"""Where the CPU's time goes, by symbol."""
