"""Rows of styled text, and how they reach the terminal."""
