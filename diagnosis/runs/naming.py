"""What to call a server's model, and what the server leaves untold."""

import re

from spilltop.probes.readings.api import Poll
from spilltop.probes.readings.sample import Launch, Server

_FILE_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")


def model_name(server: Server) -> str | None:
    traits, told = server.launch.traits, server.props.model_name
    if told and traits.names_model:
        return told
    if traits.has_daemon and server.state in ("connecting", "loading"):
        return None  # its name is yet to come, and a run must not begin under another
    if server.model and server.model.name:
        return server.model.name
    return _stem(told) or model_file_name(server.launch)


def model_file_name(launch: Launch) -> str | None:
    """As the command line gives it, without its folder and its ending."""
    return _stem(launch.flags.get("--model") or launch.flags.get("--hf-repo"))


def _stem(path: str | None) -> str | None:
    return _FILE_ENDING.sub("", (path or "").rstrip("/").rpartition("/")[2]) or None


def request_gaps(server: Server, poll: Poll | None) -> dict[str, str]:
    """The fields of a request that this server does not give, with what would supply them."""
    slots = poll.slots if poll else None
    counts = ("prompt_tokens", "cached_tokens", "context_used_tokens")
    timings = ("prefilled_tokens", "prefill_tokens_per_s")
    if not server.launch.is_llama_server and (server.launch.traits.has_daemon or not server.log):
        everything = (*counts, *timings, "first_token_s", "decode_tokens_per_s")
        return dict.fromkeys(everything, "this server does not report single requests")
    if server.log or slots is None or any(slot.prefilled_tokens is not None for slot in slots):
        return {}
    how = "run it in tmux, or with 2>server.log" if server.launch.pid else "pass --log FILE"
    gaps = dict.fromkeys(counts, f"needs the server's log: {how}")
    if poll and poll.totals is None:
        gaps |= dict.fromkeys(timings, "needs --metrics, or the log")
    return gaps
