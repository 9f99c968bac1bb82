"""What a server can be doing, and how that is known."""

from typing import Literal

Phase = Literal["loading", "idle", "sleeping", "prefill", "decode", "mixed", "stalled", "unknown"]
WorkPhase = Literal["prefill", "decode"]
ProfiledPhase = WorkPhase | Literal["unknown"]
PhaseSource = Literal["slots", "log", "metrics", "health", "process", "writes", "symbols", "gpu"]
WORKING: frozenset[Phase] = frozenset({"prefill", "decode", "mixed"})
