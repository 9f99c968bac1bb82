"""Tables, lists and figures, with a mark for what is unknown."""

from collections.abc import Callable, Iterable

from spilltop.diagnosis import text
from spilltop.output.redaction import code, table_row

UNKNOWN = "?"


def section(heading: str, body: str) -> list[str]:
    return [heading, body] if body else []


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines if line)


def facts(heading: str, values: dict[str, str]) -> str:
    return table([heading, "Value"], ([key, fact] for key, fact in values.items() if fact))


def table(headings: list[str], rows: Iterable[list[str]]) -> str:
    body = [table_row(row) for row in rows]
    return "\n".join([table_row(headings), "|---" * len(headings) + "|", *body]) if body else ""


def known(*forms: tuple[str, object]) -> str:
    return ", ".join(form.format(value) for form, value in forms if value is not None)


def name(given: str | None) -> str:
    return code(given or "") or UNKNOWN


def count(number: float) -> str:
    return f"{number:,.0f}"


def seconds(seconds: float) -> str:
    return f"{seconds:.2f} s"


def or_unknown(value: float | None, write: Callable[[float], str] = count) -> str:
    return UNKNOWN if value is None else write(value)


def size(count_bytes: int | None) -> str | None:
    return None if count_bytes is None else text.size(count_bytes)


def rate(bytes_per_s: float | None) -> str | None:
    return None if bytes_per_s is None else text.throughput(bytes_per_s)
