"""Every finding so far, with when it came and went."""

from spilltop.diagnosis.text import duration
from spilltop.tui.figures import clock
from spilltop.tui.history import Episode
from spilltop.tui.inks import FAINT, LEVEL_INKS, LEVEL_MARKS, PLAIN, STRONG
from spilltop.tui.rows import Row, fit, table
from spilltop.tui.scene import Scene
from spilltop.tui.views.page import Page

_TITLE_CELLS = 24
"""What the other columns leave for a finding's title, if they can."""


def findings_page(scene: Scene, width: int, selected: Episode | None) -> Page:
    episodes = scene.history.episodes
    if not episodes:
        return Page("findings", [[(" Nothing has been found so far.", FAINT)]])
    several = len(scene.frame.servers) > 1
    titles = ["raised", "cleared", "lasted", "pid" if several else "", "  finding"]
    lines = [[(title, FAINT) for title in titles], *(_line(each, several) for each in episodes)]
    heading, *rows = table(lines, width - _TITLE_CELLS, shed=(2, 3, 1), left=len(titles))
    for row, episode in zip(rows, episodes, strict=True):
        row.append((f"  {episode.finding.title}", FAINT if episode.cleared_time else PLAIN))
    place = episodes.index(selected) if selected in episodes else 0
    chosen = "".join(text for text, _ in rows[place])
    rows[place] = [(text, "reverse") for text, _ in fit([(f"›{chosen[1:]}", PLAIN)], width)]
    return Page("findings", rows, [heading], selected=place)


def _line(episode: Episode, with_pid: bool) -> Row:
    finding, cleared = episode.finding, episode.cleared_time
    return [
        (clock(episode.raised_time), PLAIN),
        ("active", STRONG) if cleared is None else (clock(cleared), FAINT),
        ("" if cleared is None else duration(max(cleared - episode.raised_time, 0)), FAINT),
        (str(finding.pid or "") if with_pid else "", FAINT),
        (f"{LEVEL_MARKS[finding.severity]} {finding.id}", LEVEL_INKS[finding.severity]),
    ]
