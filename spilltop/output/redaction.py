"""Makes outside text fit to paste in public: nothing private, nothing that Markdown acts on."""

import os
import re
from functools import cache
from itertools import groupby

from spilltop.diagnosis.text import plain
from spilltop.probes.runtime.files import read_text, to_int

REDACTED = "REDACTED"
MAX_CHARACTERS = 1500
FIRST_USER_ID = 1000

_SECRET_NAME = r"(?:key|token|secret|passw(?:or)?d|credentials?|authorization)"
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)[^/\s]+(?=@)",
        r"(://[^\s?]{1,500}\?)[^\s']+",
        r"(\bBearer )\S+",
        rf"""({_SECRET_NAME}(?:=|["']: ?))(?:"[^"]*"|'[^']*'|\S+)""",
        # Advice such as "pass --api-key KEY" stays readable.
        rf"(--[\w-]{{0,30}}{_SECRET_NAME} )(?=\S*\d|\S{{12}})\S+",
        r"(\b)(?:hf_|sk-|gh[pousr]_|github_pat_)[\w-]{16,}",
    )
]
_NAME = r"""[^/\\\s'":,;]+"""
_USUAL_HOMES = rf"(?:/var)?/home/{_NAME}|[/\\]Users[/\\]{_NAME}|(?<![\w/])(?:/root|~{_NAME}(?=/\w))"
_USER_MOUNT = re.compile(rf"(?<![\w/])((?:/run)?/media/){_NAME}(?=/)")

_QUOTED_COMMAND = re.compile(r"\(?`[^`]+`[),.;:]*(?!\S)")  # as a fix writes one: a span already
_WORD = re.compile(rf"{_QUOTED_COMMAND.pattern}|\S+")
_LETTER = r"[^\W_](?:_(?=[^\W_]))?"  # between two letters, an underscore is not emphasis
_HARMLESS_WORD = re.compile(rf"""[-+("']*{_LETTER}(?:{_LETTER}|[-+.,;%/=()'"×–])*:?|[×–·›/=]""")
_LINKED_WORD = re.compile(r"www\.|gh-\d|[0-9a-f]{7}", re.IGNORECASE)
_ESTIMATE_MARK = re.compile(r"(?<![^\s(])~(?=\d)")  # two tildes would strike the text between
_LIST_MARKER = re.compile(r"\d+[.)]")


def is_secret(flag: str) -> bool:
    return re.search(rf"{_SECRET_NAME}s?$", flag.removesuffix("tokens"), re.IGNORECASE) is not None


def redacted(text: str) -> str:
    text = plain(text)
    for secret in _SECRETS:
        text = secret.sub(rf"\1{REDACTED}", text)
    text = _USER_MOUNT.sub(r"\1USER", _homes().sub("~", text))
    return text if len(text) <= MAX_CHARACTERS else text[:MAX_CHARACTERS] + "…"


def code(text: str) -> str:
    return _span(redacted(text).strip())


def prose(text: str) -> str:
    """Words that could be markup go in code spans: backslashes do not stop mentions or links."""
    words = _WORD.findall(_ESTIMATE_MARK.sub("about ", redacted(text)))
    if words and _LIST_MARKER.fullmatch(words[0]):
        return _span(" ".join(words))
    runs = ((harmless, " ".join(run)) for harmless, run in groupby(words, _is_harmless))
    return " ".join(run if harmless else _span_before_comma(run) for harmless, run in runs)


def table_row(cells: list[str]) -> str:
    """A pipe ends a cell even inside a code span, and so might one that follows a backslash."""
    escaped = (cell.replace("\\|", "\\ |").replace("|", "\\|") for cell in cells)
    return f"| {' | '.join(escaped)} |"


def _is_harmless(word: str) -> bool:
    if _QUOTED_COMMAND.fullmatch(word):
        return True
    return bool(_HARMLESS_WORD.fullmatch(word)) and not _LINKED_WORD.search(word)


def _span_before_comma(text: str) -> str:
    return _span(text[:-1]) + text[-1] if text.endswith((",", ";")) else _span(text)


def _span(text: str) -> str:
    if "`" not in text:
        return f"`{text}`" if text else ""
    fence = "`" * (1 + max(map(len, re.findall("`+", text))))
    return f"{fence} {text} {fence}"


@cache
def _homes() -> re.Pattern[str]:
    """Homes in the usual places, as a recording comes from any machine, and those of this one."""
    accounts = (line.split(":") for line in read_text("/etc/passwd").splitlines())
    homes = {a[5] for a in accounts if len(a) > 5 and (to_int(a[2]) or 0) >= FIRST_USER_ID}
    homes.add(os.environ.get("HOME", ""))
    known = sorted(filter(None, (home.rstrip("/") for home in homes)), key=len, reverse=True)
    own = "".join(rf"(?<![\w/]){re.escape(home)}|" for home in known)
    return re.compile(rf"(?:{own}{_USUAL_HOMES})(?![\w-])")
