"""Reads one server without waking it."""
