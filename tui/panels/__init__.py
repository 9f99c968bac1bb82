"""The parts of the overview. Each is a function from a Scene and a size to rows."""
