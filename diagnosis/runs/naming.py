"""What to call a server's model, and what the server leaves untold."""

import re

from spilltop.probes.readings.api import Poll
from spilltop.probes.readings.sample import Server

_FILE_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")


def model_name(server: Server) -> str | None:
    kind, told = server.launch.kind, server.props.model_name
    if told and kind != "llama.cpp":  # which tells only a path
        return told
    if kind == "ollama" and server.state in ("connecting", "loading"):
        return None  # its name is yet to come, and a run must not begin under another
    if server.model and server.model.name:
        return server.model.name
    path = told or server.launch.flags.get("--model") or server.launch.flags.get("--hf-repo")
    return _FILE_ENDING.sub("", path.rpartition("/")[2]) if path else None


def request_gaps(server: Server, poll: Poll | None) -> dict[str, str]:
    """The fields of a request that this server does not give, with what would supply them."""
    slots = poll.slots if poll else None
    counts = ("prompt_tokens", "cached_tokens", "context_used_tokens")
    timings = ("prefilled_tokens", "prefill_tokens_per_s")
    if not server.launch.is_llama_server and (server.launch.kind == "ollama" or not server.log):
        everything = (*counts, *timings, "first_token_s", "decode_tokens_per_s")
        return dict.fromkeys(everything, "this server does not report single requests")
    if server.log or slots is None or any(slot.prefilled_tokens is not None for slot in slots):
        return {}
    how = "run it in tmux, or with 2>server.log" if server.launch.pid else "pass --log FILE"
    gaps = dict.fromkeys(counts, f"needs the server's log: {how}")
    if poll and poll.totals is None:
        gaps |= dict.fromkeys(timings, "needs --metrics, or the log")
    return gaps
