"""`spilltop fit`: what a model would take, and the command line that loads it."""

import argparse
import json
from dataclasses import replace

import psutil

from spilltop.diagnosis.memory.forecast import forecast
from spilltop.diagnosis.memory.plan import room_on, usable_gpus
from spilltop.diagnosis.memory.room import room_before_loading
from spilltop.diagnosis.text import plain, size
from spilltop.fitting.answer import Answer
from spilltop.fitting.question import USAGE, read_question
from spilltop.fitting.speed import expected_speeds
from spilltop.probes.gpu import survey_once


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The words pass through unparsed, as argparse would take a server's `-t` for `-ts`."""
    own = type(parser)(parser.prog, USAGE, parser.description, allow_abbrev=False)
    parser.prefix_chars = "\0"
    parser.add_argument("words", nargs="*")
    parser.set_defaults(parser=own)


def run(args: argparse.Namespace) -> int:
    question = read_question(args.parser, args.words)
    gpus = [] if question.vram == [] else usable_gpus(survey_once().gpus)
    if question.vram is None:
        room, names = room_on(gpus), [plain(gpu.card.name) for gpu in gpus]
    else:
        room, names = room_before_loading(question.vram), list(map(size, question.vram))
    if question.settings.split_mode == "none":
        room, names = replace(room, gpu_bytes=room.gpu_bytes[:1]), names[:1]
    # --vram may describe another machine, whose RAM is not known.
    ram_bytes = None if question.vram else psutil.virtual_memory().available
    if room.gpu_bytes and "--no-mmproj-offload" not in question.flags:
        room = room.plus([-question.projector_bytes, *[0] * (len(names) - 1)])
    elif ram_bytes:
        ram_bytes -= question.projector_bytes
    result = forecast(question.shape, question.settings, room, ram_bytes)
    speeds = expected_speeds(question, result.advised, gpus)
    answer = Answer(question, result, room, ram_bytes, " + ".join(names), speeds)
    print(json.dumps(answer.as_json()) if question.as_json else "\n".join(answer.lines()))
    return 0
