"""A server across its restarts."""
