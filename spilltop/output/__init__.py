"""Frames as text for other programs and people: lines, Markdown and metrics."""
