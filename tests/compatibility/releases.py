"""The folders that releases wrote."""

from pathlib import Path

RELEASES = sorted(listing.parent for listing in Path(__file__).parent.glob("*/interface.txt"))


def promised(release, topic):
    lines = (line.partition(" ") for line in (release / "interface.txt").read_text().splitlines())
    facts = {fact for name, _, fact in lines if name == topic}
    assert facts, f"{release.name} lists no {topic}"
    return facts
