"""The past that the screen keeps, and which moment of it is shown."""
