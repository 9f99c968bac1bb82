"""Takes off all that loggers, journals and containers put around a log message."""

import re

import msgspec

LONGEST_LINE = 4096
"""Longer lines are ignored. The longest that carries a fact, `system_info`, has about 600."""

_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}[A-Za-z]")
_RELAYED = re.compile(
    r"""
    (?:[\w:.+ -]{1,120}\[\d{1,10}\]:\ )?        # journald, syslog
    (?:[\w.-]{1,80}\ +\|\ )?                    # Compose
    (?:\d{4}-\d\d-\d\dT[\d:.+Z-]{8,30}\ )?      # docker logs --timestamps
    (?:\[\ *(?P<port>\d{1,5})\]\ )?             # a router, for the child on this port
    """,
    re.VERBOSE,
)
_STAMPED = re.compile(
    r"""
    (?:\d+\.\d\d\.\d{3}\.\d{3}\ )?(?:[DIWE]\ )?
    (?:(?:srv|cmn)\ +\S+:\ )?
    (?:time=\S+\ level=\w+\ source=\S+\ )?      # Ollama
    """,
    re.VERBOSE,
)
_CLOCK = re.compile(
    r'(?<![\d.])(\d{1,9})\.(\d\d)\.(\d{3})\.(\d{3})\b|^\{"type":"log","time":(\d{1,18}),'
)
COUNT = r"(\d{1,9})\b"
DECIMAL = r"\d{1,12}(?:[.,]\d{1,9})?"


class _JsonLine(msgspec.Struct):
    msg: str = ""
    """From --log-jsonl."""
    log: str = ""
    """From Docker's json-file driver."""


def unwrap(line: str) -> tuple[int | None, list[str]]:
    """The port of the router's child that wrote the line, if any, and the messages in it."""
    line = line.lstrip("\0")  # the hole that a truncation leaves under a writer that goes on
    if len(line) > LONGEST_LINE:
        return None, []
    line = _COLOUR.sub("", line)
    relayed = _RELAYED.match(line)
    assert relayed  # every part is optional
    port, line = int(relayed["port"]) if relayed["port"] else None, line[relayed.end() :]
    if not line.startswith('{"'):
        return port, [_STAMPED.sub("", line, count=1).strip()]
    try:
        record = msgspec.json.decode(line, type=_JsonLine)
    except (ValueError, RecursionError):
        return port, []
    if record.log:
        return unwrap(record.log)
    return port, [_STAMPED.sub("", part, count=1).strip() for part in record.msg.splitlines()]


def clock_s(line: str) -> float | None:
    """How long llama.cpp had run when it wrote the line, if it says."""
    if not (found := _CLOCK.search(_COLOUR.sub("", line))):
        return None
    if found[5]:
        return int(found[5]) / 1e6
    return 60 * int(found[1]) + int(found[2] + found[3] + found[4]) / 1e6


def to_float(decimal: str) -> float:
    """Servers print figures in their own locale."""
    return float(decimal.replace(",", "."))
