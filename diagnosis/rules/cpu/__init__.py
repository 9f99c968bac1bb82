"""Rules about cores, threads and the build."""
