"""The keys that matter at the moment. Those that do not fit are in the help."""

from collections.abc import Sequence

from textual.binding import Binding
from textual.keys import format_key

from spilltop.tui.drawing.memo import memoized
from spilltop.tui.drawing.rows import GAP, MARGIN, Row, join
from spilltop.tui.drawing.styles import FAINT, STRONG

# A binding's group says where in the footer it stands, and when. A screen's own have none.
QUIT = Binding.Group("quit")
PAUSED = Binding.Group("during a pause")
SERVERS = Binding.Group("with several servers")
VIEWS = Binding.Group("views")
LIVE = Binding.Group("while live")
SAVE = Binding.Group("save")


@memoized
def footer(bindings: Sequence[Binding], paused: bool, servers: int, width: int) -> Row:
    groups = [QUIT, None, *[PAUSED] * paused, *[SERVERS] * (servers > 1), VIEWS]
    groups += [SAVE] if paused else [LIVE, SAVE]
    hints = [
        [(binding.key_display or key_name(binding), STRONG), (f" {binding.description}", FAINT)]
        for group in groups
        for binding in bindings
        if binding.group is group
    ]
    return [MARGIN, *join(hints, width - 1, GAP)]


def key_name(binding: Binding) -> str:
    # Textual has a sign for enter, which many fonts lack.
    return "enter" if binding.key == "enter" else format_key(binding.key)
