"""`make gpu-check`: holds what spilltop says against what a real NVIDIA card and server do."""
