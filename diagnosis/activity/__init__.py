"""What a server is doing, and how fast: phases, rates and their recent past."""
