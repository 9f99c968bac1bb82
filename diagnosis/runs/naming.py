"""What to call a server's model."""

import re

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
