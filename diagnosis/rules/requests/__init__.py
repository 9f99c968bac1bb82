"""Rules about how requests are served."""
