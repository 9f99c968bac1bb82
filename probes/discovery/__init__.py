"""Which servers there are, and where they answer."""
