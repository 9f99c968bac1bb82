"""The server's recent requests, newest first."""

from collections.abc import Callable

from spilltop.diagnosis.frame.request import Request
from spilltop.diagnosis.text import speed
from spilltop.tui.drawing.figures import clock, count, figure, seconds
from spilltop.tui.drawing.rows import MARGIN, Row, table, wrap
from spilltop.tui.drawing.styles import ACCENT, FAINT, PLAIN, WARNING
from spilltop.tui.playback.scene import Scene
from spilltop.tui.screens.page import Page, PageScreen

# A field of Request, with its title, unit and format.
_COLUMNS: dict[str, tuple[str, str, Callable[[float], str]]] = {
    "slot": ("slot", "", count),
    "prompt_tokens": ("prompt", "tokens", count),
    "cached_tokens": ("cached", "tokens", count),
    "queued_s": ("queued", "for", seconds),
    "first_token_s": ("first", "token", seconds),
    "prefill_tokens_per_s": ("prefill", "tok/s", speed),
    "decoded_tokens": ("output", "tokens", count),
    "decode_tokens_per_s": ("decode", "tok/s", speed),
    "context_used_tokens": ("context", "in use", count),
}
_TIMINGS = ("first_token_s", "prefill_tokens_per_s", "decode_tokens_per_s")
_QUEUED_COLUMN = 4
_SHED_ORDER = (1, _QUEUED_COLUMN, 7, 9, 3, 0, 5)


class RequestsScreen(PageScreen):
    def page(self, scene: Scene, width: int) -> Page:
        server = scene.server
        if server is None:
            return Page("requests", [[(" There is no server.", FAINT)]])
        gaps = {name: why for name, why in server.request_gaps.items() if name in _COLUMNS}
        if not server.requests and (why := gaps.get("first_token_s")):  # then none will ever come
            return Page("requests", wrap([MARGIN], (f"No list: {why}.", FAINT), width - 1))
        reasons = list(dict.fromkeys(gaps.values()))
        marks = {name: f"[{reasons.index(why) + 1}]" for name, why in gaps.items()}
        lines = [
            [("started", FAINT), *((title, FAINT) for title, _, _ in _COLUMNS.values())],
            [("", FAINT), *((unit, FAINT) for _, unit, _ in _COLUMNS.values())],
            *(_line(request, marks) for request in reversed(server.requests)),
        ]
        if not any(request.queued_s for request in server.requests):
            for line in lines:
                line[_QUEUED_COLUMN] = ("", PLAIN)
        titles, units, *rows = table(lines, width, _SHED_ORDER)
        notes: list[Row] = []
        for number, reason in enumerate(reasons, 1):
            names = ", ".join(_COLUMNS[name][0] for name, why in gaps.items() if why == reason)
            notes += wrap([(f" [{number}] ", WARNING)], (f"{names}: {reason}", PLAIN), width - 1)
        if not all(request.exact for request in server.requests):
            notes += wrap([MARGIN], ("~ timed by polling, not by the server", FAINT), width - 1)
        rows = rows or [[(" No request has been seen yet.", FAINT)]]
        # In a narrow pane the notes would leave no room for the requests.
        if len(notes) > 4:
            return Page("requests", [*rows, [], *notes], [titles, units])
        return Page("requests", rows, [*notes, *([[]] if notes else []), titles, units])


def _line(request: Request, marks: dict[str, str]) -> Row:
    style = PLAIN if request.finished else ACCENT
    line = [(clock(request.start_time) + ("" if request.finished else "›"), style)]
    for name, (_, _, write) in _COLUMNS.items():
        value = getattr(request, name)
        if value is None and name == "prompt_tokens" and request.prefilled_tokens:
            line.append((f"{count(request.prefilled_tokens)}+", style))  # some may have been cached
        elif value is None and name in marks:
            line.append((marks[name], FAINT))
        elif value is not None and name in _TIMINGS and not request.exact:
            line.append((f"~{write(value)}", style))
        else:
            line.append(figure(value, write, style))
    return line
