"""Decode is well under what this hardware should give, and no other rule knows why."""

from spilltop.diagnosis.advice.fix import Fix
from spilltop.diagnosis.rules.base import CLEAR, Answer, CannotTell, Firing, Rule
from spilltop.diagnosis.rules.case import Case
from spilltop.diagnosis.rules.suspects import suspects_of_slow_decode
from spilltop.diagnosis.speed.setup import Missing
from spilltop.diagnosis.speed.words import describe_depth, describe_reads
from spilltop.diagnosis.text import speed as pace

# One healthy machine in ten is under the range, so a note waits until it is clearly so.
NOTED_SHARE_OF_LOW = 0.8


def judge(case: Case) -> Answer:
    speed = case.speed
    if case.server.launch.pid is None and case.server.state is None:
        return None  # a dmon log
    if isinstance(speed.expected, Missing):
        return CannotTell(f"not known: {speed.expected.what}")
    if not (speed.measured and speed.at_deepest and speed.enough):
        return CannotTell("too little decode timed yet")
    measured, low = speed.measured.tokens_per_s, speed.at_deepest.low_tokens_per_s
    if measured >= NOTED_SHARE_OF_LOW * low and not speed.is_far_too_slow:
        return CLEAR
    suspects = suspects_of_slow_decode(case, measured, speed.expected)
    should = f"{pace(low)} to {pace(speed.expected.high_tokens_per_s)}"
    return Firing(
        "warning" if speed.is_far_too_slow else "info",
        f"Decode runs at {pace(measured)} tok/s; this machine should give {should}",
        tuple(filter(None, (describe_reads(case.footprint, speed), describe_depth(speed)))),
        (Fix(f"suspect {suspects[0].cause}: {suspects[0].check}"),),
        lost_time_share=speed.gap_share,
        suspects=suspects,
    )


RULE = Rule(
    "slower-than-expected", "SLOW", judge, symptom_of=("slower-than-before",), last_resort=True
)
