"""The screen without a terminal: Frames and keys in, text out."""

from spilltop.diagnosis.text import plain
from spilltop.tui.drawing.rows import fit
from spilltop.tui.layout import Captions, screen_rows
from spilltop.tui.playback.viewer import Viewer


class Screen:
    def __init__(self, *frames, size=(120, 40), **captions):
        self.viewer, self.size, self.captions = Viewer(), size, Captions(**captions)
        self.receive(*frames)

    def receive(self, *frames):
        for frame in frames:
            self.viewer.receive(frame)
        return self

    def press(self, *keys):
        for key in keys:
            self.viewer.press(key)
            self.rows()  # as the app does, which keeps the scrolling within bounds
        return self

    def rows(self):
        rows = screen_rows(self.viewer, self.captions, *self.size)
        return [fit(row, self.size[0]) for row in rows]

    def lines(self):
        return [plain("".join(text for text, _ in row)) for row in self.rows()]

    def line(self, start):
        """The one that starts so, or else an empty one."""
        return next((line for line in self.lines() if line.lstrip().startswith(start)), "")

    @property
    def text(self):
        return "\n".join(self.lines())

    @property
    def words(self):
        """The text, whatever its wrapping and alignment."""
        return " ".join(self.text.split())
