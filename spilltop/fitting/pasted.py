"""Picks the options that a command knows out of a llama-server command line, as people paste it."""

import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from spilltop.errors import UsageError
from spilltop.probes.servers.llama_flags import parse_flags

_FLAG = re.compile(r"--?[A-Za-z][A-Za-z0-9_.-]{0,40}(?==|\Z)")
_VARIABLE = re.compile(r"([A-Z_][A-Z0-9_]*)=(.*)", re.DOTALL)
_SHELL_OPERATOR = re.compile(r"[0-9]?[|&<>]")
_TAKES_SECRET = ("--api-key", "--hf-token", "-hft")  # A key may begin with a dash.


@dataclass
class ServerCommand:
    program: tuple[str, ...] = ()
    """Empty where only flags were given."""
    words: list[str] = field(default_factory=list)
    """For the parser: the known options, with their values."""
    ignored: list[str] = field(default_factory=list)
    """Names only, as a value may be a key or a prompt."""
    unknown: list[str] = field(default_factory=list)
    """Outside a pasted command, flags that llama-server is not known to have. Likely slips."""


def read_command(words: Sequence[str], known: Collection[str]) -> ServerCommand:
    words = [part for word in words for part in _unquoted(word) if part != "--"]
    command = ServerCommand()
    if found := _program_at(words):
        command.program = tuple(words[found])
        before, words = words[: found.start], words[found.stop :]
        words = [part for word in before for part in _as_flags(word, command.ignored)] + words
    pasted = bool(found) or any(word.partition("=")[0] in ("-m", "--model") for word in words)
    is_value = is_secret = False
    for word in words:
        flag = None if is_secret else _FLAG.match(word)
        if flag:
            name = flag[0].replace("_", "-")
            skipped = name not in known
            if not skipped:
                command.words.append(name + word[flag.end() :])
            elif pasted or parse_flags([name, "x"], None):
                command.ignored.append(name)
            else:
                command.unknown.append(name)
            is_value = skipped and word == flag[0]
            is_secret = is_value and name in _TAKES_SECRET
        elif not is_value or (not pasted and word.endswith(".gguf")):
            command.words.append(word)
        else:
            is_value, is_secret = pasted, False  # In a command, some flags take several values.
    return command


def _unquoted(word: str) -> list[str]:
    """The words of a command that came as one argument, up to a pipe or a redirection."""
    if not re.search(r"llama(-server(\.exe)?|\s+server?)['\"]?[\s\\]+-", word):
        return [word]
    try:
        parts = shlex.split(re.sub(r"\\\s*\n", " ", word))
    except ValueError as error:
        raise UsageError(f"the command cannot be read: {str(error).lower()}") from None
    return list(takewhile(lambda part: not _SHELL_OPERATOR.match(part), parts))


def _program_at(words: Sequence[str]) -> slice | None:
    for place, word in enumerate(words):
        name = word.rpartition("/")[2].removesuffix(".exe")
        if name == "llama-server":
            return slice(place, place + 1)
        if name == "llama" and words[place + 1 : place + 2] in (["serve"], ["server"]):
            return slice(place, place + 2)
    return None


def _as_flags(word: str, ignored: list[str]) -> list[str]:
    """A word from before the program's name: an option of ours, a variable, or a prompt sign."""
    variable = _VARIABLE.fullmatch(word)
    if not variable:
        return [] if word in ("$", "env", "sudo", "exec", "nohup") else [word]
    flags = parse_flags((), {variable[1]: variable[2]})
    if not flags:
        ignored.append(variable[1])
    return [f"{name}={value}" if value else name for name, value in flags.items()]
