"""Rules about how requests are served."""

MODULES = (
    "server_stalled",
    "reload_churn",
    "prompt_cache_miss",
    "queueing",
    "small_batch",
)
