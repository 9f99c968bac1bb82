"""Rules about where the model lies, and whether it fits."""
