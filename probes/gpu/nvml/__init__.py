"""NVIDIA cards, through nvidia-ml-py. Importing any module here imports that binding."""
