"""What a server really did, from its own timings, to hold the monitor's Frames against."""

import statistics
import time
from dataclasses import dataclass

SETTLING_S = 1.5


@dataclass
class Answer:
    began: float
    first_token: float
    ended: float
    timings: dict


class Truth:
    def __init__(self, server):
        self.answers = []
        self._server = server

    def complete(self, prompt, predict, **options):
        began = time.time()
        timings = self._server.complete(prompt, predict, **options)
        ended = time.time()
        answer = Answer(began, ended - timings["predicted_ms"] / 1000, ended, timings)
        self.answers.append(answer)
        return answer

    def sizes(self, prefill_s, decode_s):
        """The prompt and reply lengths that take about this long on this machine and build."""
        timings = self._server.complete(256, 16)
        return (
            min(round(prefill_s * timings["prompt_per_second"]), 3000),
            min(round(decode_s * timings["predicted_per_second"]), 1000),
        )

    def phase_at(self, at):
        phases = {
            "prefill" if at < answer.first_token else "decode"
            for answer in self.answers
            if answer.began <= at < answer.ended
        }
        return "mixed" if len(phases) > 1 else phases.pop() if phases else "idle"

    def settled(self, frames):
        """The true phase and the server's Frame, leaving out those just after a change."""
        changes = [at for a in self.answers for at in (a.began, a.first_token, a.ended)]
        return [
            (self.phase_at(frame["time"]), frame["servers"][0])
            for frame in frames
            if frame["time"] > min(changes)
            and not any(-0.05 <= frame["time"] - at < SETTLING_S for at in changes)
        ]

    def live_speed_error(self, answer, frames):
        """Of the mean live speed through this answer's decode, as a share of the server's own."""
        speeds = [
            speed
            for frame in frames
            if answer.first_token + SETTLING_S < frame["time"] < answer.ended
            and (speed := frame["servers"][0]["decode_tokens_per_s"])
        ]
        return statistics.fmean(speeds) / figures(answer.timings)["decode_tokens_per_s"] - 1


def figures(timings):
    """What a request should show, from the timings that its client got."""
    decoded, decode_s = timings["predicted_n"], timings["predicted_ms"] / 1000
    return {
        "cached_tokens": timings["cache_n"],
        "prefilled_tokens": timings["prompt_n"],
        "decoded_tokens": decoded,
        "prefill_tokens_per_s": timings["prompt_n"] / timings["prompt_ms"] * 1000,
        "decode_tokens_per_s": (decoded - 1) / decode_s,
    }
