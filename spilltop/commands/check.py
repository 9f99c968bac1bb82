"""Observes for a while, then prints the diagnosis. The exit code says whether all is well."""

import argparse
from collections.abc import Iterator

from spilltop import lines, markdown, observe, summary
from spilltop.diagnosis.frame import Frame
from spilltop.errors import UsageError

LONGEST_S = 7 * 24 * 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--for",
        dest="duration_s",
        type=observe.seconds(observe.SHORTEST_INTERVAL_S, LONGEST_S),
        default=10.0,
        metavar="SECONDS",
        help="how long to observe (default: 10); Ctrl-C ends it early",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the Frame as JSON")
    form.add_argument("--markdown", action="store_true", help="print a report for a bug tracker")
    observe.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with observe.observe(args) as observer:
        frame = summary.sum_up(_for(args.duration_s - args.interval / 2, observer.frames()))
    if frame is None or not (frame.servers or frame.findings):
        raise UsageError("no server is running: start one, or name one with --pid or --url")
    if args.json:
        print(lines.to_json(frame))
    elif args.markdown:
        print(markdown.report(frame).rstrip())
    else:
        print(summary.in_words(frame))
    return 1 if summary.has_warning(frame) else 0


def _for(duration_s: float, frames: Iterator[Frame]) -> Iterator[Frame]:
    """At least two Frames, as the first has no rates."""
    try:
        for frame in frames:
            yield frame
            if frame.elapsed_s > max(duration_s, 0):
                return
    except KeyboardInterrupt:
        return
