from msgspec.structs import replace

from spilltop.diagnosis.frame import ServerFrame
from spilltop.diagnosis.frame.finding import Finding
from spilltop.diagnosis.runs.episodes import MAX_EPISODES, FindingHistory
from tests.support.full_frame import BARE_FRAME


def frame(second, *findings):
    """Each finding is its server's id, its pid and its severity."""
    return replace(
        BARE_FRAME,
        time=1000 + second,
        elapsed_s=second,
        servers=tuple(
            ServerFrame(pid, "llama.cpp", BARE_FRAME.verdict, name) for name, pid, _ in findings
        ),
        findings=tuple(Finding("thrashing", how, pid, "", (), "") for _, pid, how in findings),
    )


def test_an_episode_keeps_its_gravest_reading_and_outlasts_a_change_of_pid():
    history = FindingHistory()
    (episode,) = history.add(frame(1, ("a", 1, "warning")))
    assert history.add(frame(2, ("a", 1, "critical"))) == []
    assert history.add(frame(3, ("a", 2, "warning"))) == []
    history.add(frame(4))
    assert (episode.server_id, episode.finding.severity) == ("a", "critical")
    assert (episode.raised_elapsed_s, episode.raised_time, episode.cleared_time) == (1, 1001, 1004)


def test_old_episodes_are_forgotten_but_never_one_that_stands():
    history, lasting = FindingHistory(), ("a", 1, "info")
    for second in range(4 * MAX_EPISODES):
        history.add(frame(second, lasting, *[("b", 2, "warning")] * (second % 2)))
    assert [episode.server_id for episode in history.episodes] == ["b"] * MAX_EPISODES + ["a"]
