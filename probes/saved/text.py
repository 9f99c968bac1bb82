"""A saved file or a pipe as lines of text, of which a very long one gives only a selection."""

import codecs
import gzip
import io
import os
import stat
import zlib
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from pathlib import Path

from spilltop.probes.readings.source import SourceStatus

LONGEST_LINE = 16 << 10
"""The rest of a longer line is dropped. The names of all --query-gpu fields take 6 KiB."""
OPENING_CHARACTERS = 256 << 10
UNDATED = datetime(1970, 1, 2)
"""Where a file without dates begins: the first day that is after the epoch in every time zone."""
SKIPPED = "\f"
"""Stands as a line wherever some are left out."""

_SKIPPED_PART = SourceStatus(
    "part of the file", "missing", "it is long, and only --full reads all of it"
)
_REPORT_EVERY = 1 << 16
_SPACING = 1.15  # each block that is read for its place alone lies this much further in
_FIRST_OF_A_KIND = 2
_MOST_KINDS = 200
_EDGE_SHARE = 1 / 16  # of `whole`, read at each end of a longer file


Progress = Callable[[int, int | None], None]
"""Is told the bytes read, and those of the whole file if it is no pipe."""


class SavedFileError(Exception):
    """The file cannot be read as what it seemed to be. The message says why."""


@dataclass(frozen=True)
class Selection:
    """How to choose among the blocks of a long file without parsing them."""

    whole: int
    """Up to so many characters, all is read."""
    block: int
    kind_of: Callable[[str], Hashable]
    """Blocks of one kind would teach the diagnosis the same, so only the first few are read."""
    sets_up: Callable[[str], bool] = lambda block: False
    """Whether the blocks after it cannot be understood without it."""


class Text:
    def __init__(
        self,
        file: io.BufferedReader,
        *,
        full: bool,
        on_progress: Progress | None,
    ) -> None:
        status = os.fstat(file.fileno())
        self._size_bytes = status.st_size if stat.S_ISREG(status.st_mode) else None
        plain = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        self._file = io.TextIOWrapper(plain, _encoding(plain.peek(4)), errors="replace")
        self._source, self._full, self._on_progress = file, full, on_progress
        self._reported = 0
        self._opening: list[str] = []
        self._skipped = False
        self.unwrap: Callable[[str], str] = str
        """Takes off what stands around each line."""

    def sources(self, name: str, detail: str = "") -> tuple[SourceStatus, ...]:
        read = SourceStatus(name, "ok", detail)
        return (read, _SKIPPED_PART) if self._skipped else (read,)

    def opening(self) -> Iterator[str]:
        """The first lines, which `lines` gives again. A pipe is read no further than is asked."""
        size = 0
        while size < OPENING_CHARACTERS and (line := self._file.readline(LONGEST_LINE)):
            self._opening.append(line)
            size += len(line)
            yield line

    def lines(self, selection: Selection) -> Iterator[str]:
        """Each with its line end, if it has one."""
        whole = selection.whole
        head = whole * _EDGE_SHARE if (self._size_bytes or 0) > whole else whole
        position, continued = 0, False
        for line in chain(self._opening, iter(lambda: self._file.readline(LONGEST_LINE), "")):
            if not continued:
                yield self.unwrap(line)
            position, continued = position + len(line), not line.endswith("\n")
            self._report(position)
            if position > head and not (continued or self._full) and position >= self._opened:
                break
        for block in self._selected(selection, position):
            yield from (self.unwrap(line[:LONGEST_LINE]) for line in io.StringIO(block))

    def _report(self, position: int) -> None:
        if self._on_progress and position - self._reported > _REPORT_EVERY:
            self._reported = position
            self._on_progress(
                self._source.tell() if self._size_bytes else position, self._size_bytes
            )

    @property
    def _opened(self) -> int:
        return sum(map(len, self._opening))

    def _selected(self, selection: Selection, position: int) -> Iterator[str]:
        """Blocks of a new kind with their neighbours, others at growing distances, and the end."""
        passed: deque[str] = deque(maxlen=int(selection.whole * _EDGE_SHARE / selection.block))
        seen: Counter[Hashable] = Counter()
        set_up: deque[str] = deque(maxlen=4)
        gap = follows_new = follows_set_up = False
        due = position * _SPACING

        def catch_up(blocks: int) -> Iterator[str]:
            while len(passed) > blocks:
                pass_over(passed.popleft())
            if gap:
                self._skipped = True
                yield from (SKIPPED, *set_up, SKIPPED)
            yield from passed

        def pass_over(block: str) -> None:
            nonlocal gap, follows_set_up
            sets_up = selection.sets_up(block)
            if sets_up and not follows_set_up:
                set_up.clear()
            if sets_up or follows_set_up:
                set_up.append(block)
            gap, follows_set_up = True, sets_up

        while block := self._file.read(selection.block):
            block += self._file.readline(LONGEST_LINE)
            position += len(block)
            self._report(position)
            kind = selection.kind_of(block)
            is_new = seen[kind] < _FIRST_OF_A_KIND and (kind in seen or len(seen) < _MOST_KINDS)
            if is_new:
                seen[kind] += 1
            if is_new or follows_new or position >= due:
                yield from catch_up(1 if is_new else 0)
                yield block
                passed.clear()
                set_up.clear()
                gap, due = False, position * _SPACING if position >= due else due
            else:
                if len(passed) == passed.maxlen:
                    pass_over(passed.popleft())
                passed.append(block)
            follows_new = is_new
        yield from catch_up(len(passed))


@contextmanager
def open_text(
    path: Path, *, full: bool = False, on_progress: Progress | None = None
) -> Iterator[Text]:
    """`-` is standard input. Whatever goes wrong inside is told with the file's name."""
    is_input = str(path) == "-"
    name = "standard input" if is_input else path
    try:
        with open(0 if is_input else path, "rb", closefd=not is_input) as file:
            yield Text(file, full=full, on_progress=on_progress)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise SavedFileError(f"cannot read {name}: {reason}") from None
    except SavedFileError as error:
        raise SavedFileError(f"{name}: {error}") from None


def _encoding(start: bytes) -> str:
    """PowerShell's `>` writes UTF-16."""
    if start.startswith(codecs.BOM_UTF16_LE) or start[1:4:2] == b"\0\0":
        return "utf-16-le"
    if start.startswith(codecs.BOM_UTF16_BE) or start[0:3:2] == b"\0\0":
        return "utf-16-be"
    return "utf-8"
