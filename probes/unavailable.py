"""Why a source gives nothing, and what would cure that."""

from spilltop.probes.readings.source import SourceState, SourceStatus


class Unavailable(Exception):
    def __init__(self, state: SourceState, detail: str, remedy: str = "") -> None:
        super().__init__(detail)
        self.state = state
        self.detail = detail
        self.remedy = remedy

    def status(self, name: str, pid: int | None) -> SourceStatus:
        # A path or an argument can hold bytes that are not UTF-8.
        detail, remedy = (
            text.encode(errors="replace").decode() for text in (self.detail, self.remedy)
        )
        return SourceStatus(name, self.state, detail, remedy, pid)
