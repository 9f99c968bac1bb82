"""Every finding so far, with when it came and went."""

from spilltop.diagnosis.text import duration
from spilltop.tui.drawing.figures import clock
from spilltop.tui.drawing.rows import Row, blank, table
from spilltop.tui.drawing.styles import FAINT, LEVEL_INKS, LEVEL_MARKS, PLAIN, STRONG
from spilltop.tui.playback.history import Episode
from spilltop.tui.scene import Scene
from spilltop.tui.screens.page import Page


def findings_page(scene: Scene, width: int, selected: Episode | None) -> Page:
    episodes = scene.history.episodes
    if not episodes:
        return Page("findings", [[(" Nothing has been found so far.", FAINT)]])
    several = len(scene.frame.servers) > 1
    titles = ["raised", "cleared", "lasted", "pid" if several else "", "  finding"]
    lines = [[(title, FAINT) for title in titles], *(_line(each, several) for each in episodes)]
    heading, *heads = table(lines, width, shed=(2, 3, 1), left=len(titles))
    chosen = selected if selected in episodes else episodes[0]
    rows: list[Row] = []
    for head, episode in zip(heads, episodes, strict=True):
        if episode is chosen:
            text = "".join(text for text, _ in head)
            head = [(f"›{text[1:]}".ljust(width), "reverse")]
        rows += [
            head,
            [blank(3), (episode.finding.title, PLAIN if episode.cleared_time is None else FAINT)],
        ]
    first = 2 * episodes.index(chosen)
    return Page("findings", rows, [heading], selected=range(first, first + 2))


def _line(episode: Episode, with_pid: bool) -> Row:
    finding, cleared = episode.finding, episode.cleared_time
    return [
        (clock(episode.raised_time), PLAIN),
        ("active", STRONG) if cleared is None else (clock(cleared), FAINT),
        ("" if cleared is None else duration(max(cleared - episode.raised_time, 0)), FAINT),
        (str(finding.pid or "") if with_pid else "", FAINT),
        (f"{LEVEL_MARKS[finding.severity]} {finding.id}", LEVEL_INKS[finding.severity]),
    ]
