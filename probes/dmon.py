"""Turns a saved or pasted `nvidia-smi dmon` log into Samples."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from pathlib import Path

from spilltop.probes.readings.gpu import Card, Gpu, GpuSurvey, Throttle
from spilltop.probes.readings.sample import Sample
from spilltop.probes.readings.source import SourceStatus

# The widest real line has about 500 characters, and a header returns every screenful.
LONGEST_LINE = 4096
LONGEST_PREAMBLE_LINES = 2000
MOST_GPUS = 256

_METERS = {"sm", "mem", "rxpci", "txpci", "pcirx", "pcitx", "pci", "fb"}
_SENSORS = {"pwr", "gtemp", "temp", "mclk", "pclk", "pviol", "tviol"}
_USEFUL = _METERS | _SENSORS
_UNUSED = {"mtemp", "enc", "dec", "jpg", "ofa", "bar1", "ccpm", "sbecc", "dbecc"}
_LEADING = {"date", "time", "gpu"}
_COMMAND = "nvidia-smi dmon -s pucvmet -o DT"

# Colour codes, the marks of a quotation or of Markdown, and invisible characters.
_DECORATION = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\^C|^[> ]*>|[`*\ufeff\u200b\0]")
_NUMBER = re.compile(r"(\d{1,3}(?:[,.'\s]\d{3})+|\d{1,12})(?:[.,](\d{1,6}))?\s?(?:%|[A-Za-z/]+)?")
_DELAY = re.compile(r"dmon\b.*\s(?:-d|--delay)[ =]*([1-9]\d{0,4})\b")
_CLOCK = re.compile(r"(\d\d?):(\d\d):(\d\d)(?:\.\d+)?\s?([AaPp][Mm])?")
_DATE = re.compile(r"(20\d\d)(\d\d)(\d\d)")
_UNDATED = date(1970, 1, 2)  # the first day that is after the epoch in every time zone
_LONGEST_STEP_S = 86400
_MIB = 1 << 20
_SILENT_ROWS_WHEN_LOST = 3

Row = dict[str, str]


class DmonError(Exception):
    """The file is not a dmon log that can be read. The message says why."""


def read_dmon(path: Path) -> Iterator[Sample]:
    try:
        with path.open("rb") as file:
            text = io.TextIOWrapper(file, _encoding(file.peek(64)), errors="replace")
            yield from _samples(_Table(iter(lambda: text.readline(LONGEST_LINE), "")))
    except OSError as error:
        raise DmonError(f"cannot read {path}: {error.strerror}") from error
    except DmonError as error:
        raise DmonError(f"{path}: {error}") from None


def _encoding(start: bytes) -> str:
    if start.startswith(codecs.BOM_UTF16_LE) or start[1:4:2] == b"\0\0":
        return "utf-16-le"
    if start.startswith(codecs.BOM_UTF16_BE) or start[0:3:2] == b"\0\0":
        return "utf-16-be"
    return "utf-8"


@dataclass(frozen=True)
class _Header:
    columns: list[str]
    delimiter: str | None

    @classmethod
    def parse(cls, line: str) -> "_Header | None":
        if "gpu" not in line.lower():
            return None
        delimiters = (*(mark for mark in ",;|\t" if mark in line), None)
        return next(filter(None, (cls._split_by(mark, line) for mark in delimiters)), None)

    @classmethod
    def _split_by(cls, delimiter: str | None, line: str) -> "_Header | None":
        cells = _split(line.lower().replace("#", ""), delimiter)
        columns = [cell.partition(" ")[0] for cell in cells]  # less a unit, as in "sm (%)"
        names = [column for column in columns if column]
        known = [name for name in names if name in _LEADING | _USEFUL | _UNUSED]
        # --gpm-metrics adds any number of columns, but a sentence about a GPU is no header.
        as_printed = line.lstrip().startswith("#") and names[:1] == known[:1]
        if "gpu" in known and len(known) > 1 and (as_printed or 2 * len(known) > len(names)):
            return cls(columns, delimiter)
        return None

    def row(self, line: str) -> Row | None:
        cells = _split(line, self.delimiter)
        while len(cells) > len(self.columns) and not cells[-1]:
            cells.pop()
        if len(cells) != len(self.columns):
            return None
        row = dict(zip(self.columns, cells, strict=True))
        index = _number(row["gpu"])
        return row if index is not None and index < MOST_GPUS else None


def _split(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return line.split()
    cells = next(csv.reader([line.strip("\n")], delimiter=delimiter, skipinitialspace=True), [])
    cells = [cell.strip() for cell in cells]
    return [cell for cell in cells if cell] if delimiter == "\t" else cells


class _Table:
    """The rows of a log, picked out from whatever surrounds them."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.delay_s = 1.0
        self.skipped = 0
        self._lines = (_DECORATION.sub("", line) for line in lines)

    def rows(self) -> Iterator[Row]:
        header, preamble = self._first_header()
        found, widths = False, (0, 0)
        # A paste can begin between two headers, so rows may precede the first.
        for line in itertools.chain(preamble, self._lines):
            if repeated := _Header.parse(line):
                header = repeated
            elif (row := header.row(line)) is None:
                self.skipped += line.lstrip()[:1].isdecimal()
            elif _torn(line, widths):
                self.skipped += 1
            else:
                found = True
                yield row
            widths = widths[1], len(line.rstrip())
        if not found:
            columns = " ".join(header.columns)
            raise DmonError(f"no row has a value for each column of the dmon header ({columns})")

    def _first_header(self) -> tuple[_Header, list[str]]:
        preamble: list[str] = []
        for line in itertools.islice(self._lines, LONGEST_PREAMBLE_LINES):
            if (header := _Header.parse(line)) is None:
                preamble.append(line)
                if delay := _DELAY.search(line):
                    self.delay_s = float(delay[1])
            elif "pid" in header.columns:
                raise DmonError(f"this is the output of pmon, not dmon; run `{_COMMAND}`")
            elif _USEFUL.isdisjoint(header.columns):
                raise DmonError(f"no useful column (sm, mem, rxpci, pclk...); run `{_COMMAND}`")
            else:
                return header, [*preamble, line]
        raise DmonError(
            "no dmon header (a line such as `# gpu sm mem`), so the columns are unknown; "
            f"include it, or run `{_COMMAND}`"
        )


def _torn(line: str, widths: tuple[int, int]) -> bool:
    """Whether the file ends inside a number. Only columns of fixed width can show that."""
    return not line.endswith("\n") and "  " in line and len(line.rstrip()) < widths[0] == widths[1]


def _samples(table: _Table) -> Iterator[Sample]:
    clock = _Clock()
    silent_rows: dict[int, int] = {}
    for rows in _rounds(table.rows()):
        clock.advance(rows[0], table.delay_s)
        gpus = []
        for gpu in map(_gpu, rows):
            index = gpu.card.index
            if gpu != Gpu(gpu.card):
                silent_rows[index] = 0
            elif index in silent_rows:
                silent_rows[index] += 1
            lost = silent_rows.get(index, 0) >= _SILENT_ROWS_WHEN_LOST
            gpus.append(Gpu(gpu.card, "lost") if lost else gpu)
        detail = f"incomplete rows skipped: {table.skipped}" if table.skipped else ""
        source = SourceStatus("dmon log", "ok", detail)
        survey = GpuSurvey(tuple(gpus))
        yield Sample(clock.elapsed_s, clock.now.timestamp(), survey=survey, sources=(source,))


def _rounds(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """dmon prints one row for each GPU, in order, and then starts again."""
    current: list[Row] = []
    for row in rows:
        if current and _index(row) <= _index(current[-1]):
            yield current
            current = []
        current.append(row)
    yield current


class _Clock:
    """Follows the log's timestamps, or counts where it has none."""

    def __init__(self) -> None:
        self.now = datetime.combine(_UNDATED, time())
        self.elapsed_s = 0.0
        self._started = False

    def advance(self, row: Row, delay_s: float) -> None:
        stamp = self._stamp(row)
        if self._started:
            step_s = (stamp - self.now).total_seconds() if stamp else 0
            self.elapsed_s += step_s if 0 < step_s <= _LONGEST_STEP_S else delay_s
            stamp = stamp or self.now + timedelta(seconds=delay_s)
        self.now, self._started = stamp or self.now, True

    def _stamp(self, row: Row) -> datetime | None:
        clock = _CLOCK.fullmatch(row.get("time", ""))
        day = _DATE.match(re.sub(r"\D", "", row.get("date", "")))
        if not clock:
            return None
        hour, minute, second = map(int, clock.groups()[:3])
        if clock[4]:
            hour = hour % 12 + (12 if clock[4].lower() == "pm" else 0)
        try:
            today = date(*map(int, day.groups())) if day else self.now.date()
            stamp = datetime.combine(today, time(hour, minute, second))
        except ValueError:
            return None
        past_midnight = not day and self.now - stamp > timedelta(hours=12)
        return stamp + timedelta(days=past_midnight)


def _gpu(row: Row) -> Gpu:
    def cell(*columns: str, scale: float = 1, most: float = 1e9) -> float | None:
        values = (_number(row.get(column, "")) for column in columns)
        return next((v * scale for v in values if v is not None and v <= most), None)

    def whole(column: str, scale: int = 1) -> int | None:
        value = cell(column, scale=scale)
        return None if value is None else int(value)

    def traffic(column: str, gpm_column: str) -> float | None:
        value = cell(column, scale=1e6)
        return cell(gpm_column, scale=_MIB) if value is None else value

    violations: dict[Throttle, float | None] = {
        "power-cap": cell("pviol"),
        "thermal": cell("tviol"),
    }
    known = any(value is not None for value in violations.values())
    sm, mem = cell("sm", most=100), cell("mem", most=100)
    # A GB10 has no bus and no VRAM to report, and leaves `mem` at 0 however hard it works.
    unified = (sm or 0) >= 50 and mem == 0 and "-" in map(row.get, ("rxpci", "fb", "mclk"))
    return Gpu(
        Card(_index(row), "nvidia", "NVIDIA GPU"),
        sm_percent=sm,
        mem_percent=None if unified else mem,
        pcie_rx_bytes_per_s=traffic("rxpci", "pcirx"),
        pcie_tx_bytes_per_s=traffic("txpci", "pcitx"),
        pcie_replays=whole("pci"),
        vram_used_bytes=whole("fb", _MIB),
        power_w=cell("pwr"),
        temperature_c=cell("gtemp", "temp"),
        sm_clock_mhz=whole("pclk"),
        mem_clock_mhz=whole("mclk"),
        throttles=tuple(name for name, value in violations.items() if value) if known else None,
    )


def _index(row: Row) -> int:
    return int(_number(row["gpu"]) or 0)


def _number(cell: str) -> float | None:
    """dmon prints whole numbers, so a mark before three digits is a spreadsheet's grouping."""
    found = _NUMBER.fullmatch(cell)
    return float(re.sub(r"\D", "", found[1]) + f".{found[2] or 0}") if found else None
