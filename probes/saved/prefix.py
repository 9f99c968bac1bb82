"""Learns what a wrapper, such as kubectl or a launcher, puts before each line."""

import re
from collections.abc import Callable

from spilltop.probes.logs.lines import is_known_wrapping, payload, unwrap

# How a server's own lines start. Within quotes they would be someone's prompt.
_SERVER_LINE = re.compile(
    r'([^"]{0,160}?)(?<![\w.])(?:\d+\.\d\d\.\d{3}\.\d{3} [DIWE] |slot +\w+: id |srv +\w+: '
    r"|(?:llm_)?load_tensors: |llama_model_load\w*: |ggml_(?:cuda_init|vulkan): |build: \d"
    r"|time=\S+ level=|\[GIN\] |INFO \[ *\w+\] .* timestamp=)"
)
_PARTS = re.compile(r"(\d+)|([^\W\d]+)|(\s+)|(.)")
_SHAPES = {1: r"\d+", 2: r"[^\W\d]+", 3: r"\s+"}


class Prefix:
    def __init__(self) -> None:
        self._shape: re.Pattern[str] | None = None

    def removed_from(self, line: str) -> str:
        """A line that is known by its start shows the prefix, which the others then lose too."""
        if found := _SERVER_LINE.match(line):
            self._shape = None if is_known_wrapping(found[1]) else _shape_of(found[1])
        return self._shape.sub("", line) if self._shape else line


def unwrapping_like(header: str) -> Callable[[str], str]:
    """For a table. Its rows may start with a time of their own, but its header never does."""
    text = payload(header)
    message = "".join(unwrap(text.rstrip("\n"))[1])
    shape = _shape_of(text[: max(text.find(message), 0)])
    return lambda line: shape.sub("", payload(line))


def _shape_of(prefix: str) -> re.Pattern[str]:
    """Its punctuation stays, while its times, levels and padding vary."""
    parts = _PARTS.finditer(prefix)
    return re.compile("^" + "".join(_SHAPES.get(p.lastindex or 0, re.escape(p[0])) for p in parts))
