"""Rules about a GPU and its bus."""
