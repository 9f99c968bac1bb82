"""What kind of memory a GPU has and how fast it is, whether or not its driver says."""
