"""Rules about cores, threads and the build."""

MODULES = (
    "cpu_quota",
    "threads_oversubscribed",
    "cpu_contention",
    "threads_underused",
    "slow_build",
)
