"""One line a second."""

import argparse

from spilltop import observe
from spilltop.output import lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="one Frame a line")
    observe.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with observe.observe(args) as observer:
        lines.print_frames(observer.frames(), as_json=args.json)
    return 0
