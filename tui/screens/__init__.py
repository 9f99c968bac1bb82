"""A Screen for each view, with the keys that are its own."""
