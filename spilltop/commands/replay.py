"""Plays a recording or an `nvidia-smi dmon` log through the same diagnosis as a live run."""

import argparse
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from spilltop import observe, screen
from spilltop.diagnosis.engine import Diagnosis
from spilltop.errors import UsageError
from spilltop.output import lines, markdown, summary
from spilltop.probes.readings.sample import Sample
from spilltop.probes.saved.dmon import DmonError, read_dmon
from spilltop.probes.saved.recording import RecordingError, is_recording, read_recording


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a recording or a dmon log")
    add_options(parser)


def add_options(parser: argparse.ArgumentParser) -> None:
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="one Frame a line, without waiting")
    form.add_argument("--markdown", action="store_true", help="print a report for a bug tracker")
    parser.add_argument(
        "--speed",
        type=_speed,
        default=1.0,
        metavar="TIMES",
        help="of the screen's playback (default: 1)",
    )
    observe.add_ignore(parser)


def run(args: argparse.Namespace) -> int:
    return play(args.file, f"replay of {args.file.name}", args)


def play(path: Path, banner: str, args: argparse.Namespace) -> int:
    frames = Diagnosis(args.ignore).frames(_samples(path))
    first = next(frames, None)  # a file that cannot be read is refused before the screen opens
    if first is None:
        raise UsageError(f"{path} holds no samples")
    frames = chain([first], frames)
    if args.markdown:
        print(markdown.report(summary.sum_up(frames) or first).rstrip())
    elif args.json or not screen.has_terminal():
        lines.print_frames(frames, as_json=args.json)
    else:
        screen.play(partial(_samples, path), partial(Diagnosis, args.ignore), banner, args.speed)
    return 0


def _samples(path: Path) -> Iterator[Sample]:
    try:
        yield from read_recording(path) if is_recording(path) else read_dmon(path)
    except (RecordingError, DmonError) as error:
        raise UsageError(str(error)) from None


def _speed(text: str) -> float:
    try:
        return observe.seconds(0.1, 1000)(text)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number from 0.1 to 1000") from None
