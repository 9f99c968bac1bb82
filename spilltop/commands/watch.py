"""One line a second."""

import argparse
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from spilltop import observe
from spilltop.diagnosis.frame import Frame
from spilltop.output import lines
from spilltop.relay import discard_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="one Frame a line")
    observe.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with observe.observe(args) as observer:
        print_frames(observer.frames(), as_json=args.json, recording=bool(args.record))
    return 0


def print_frames(frames: Iterator[Frame], *, as_json: bool, recording: bool) -> None:
    """A recording outlasts the reader of the lines."""
    try:
        lines.print_frames(frames, as_json=as_json)
    except BrokenPipeError:
        if not recording:
            raise
        discard_output()
        with suppress(OSError):
            print("spilltop: the output was closed; recording goes on", file=sys.stderr)
        deque(frames, maxlen=0)
    except (KeyboardInterrupt, SystemExit):
        discard_output()
        raise
