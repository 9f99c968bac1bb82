"""What every view gives."""

from dataclasses import dataclass, field

from spilltop.tui.drawing.rows import Row


@dataclass
class Page:
    title: str
    rows: list[Row]
    heading: list[Row] = field(default_factory=list)
    """Stays in place while the rows scroll."""
    from_end: bool = False
    """Whether it opens on its last rows, and follows them as they come."""
    selected: range | None = None
    """The rows that have to stay in sight."""
