"""Remembers each run of a server, to compare it with the next and to notice reloads."""

import statistics
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from spilltop.diagnosis.frame import ServerFrame
from spilltop.diagnosis.frame.comparison import Comparison, Measure
from spilltop.diagnosis.frame.memory import Placement
from spilltop.diagnosis.frame.request import Request
from spilltop.probes.readings.sample import Launch

KEPT_RUNS = 32
# Decode slows with depth, and a first token waits on its prompt, so only like requests compare.
LIKE_RATIO = 1.5
SHALLOW_TOKENS = 512
TIMED_PREFILL_TOKENS = 32  # a shorter prefill measures overhead, not speed

_Figure = Callable[[Request], float | None]


@dataclass
class Run:
    launch: Launch
    began_at: float
    seen_at: float
    ended: bool = False
    frame: ServerFrame | None = None
    """The latest one in which the model was loaded."""
    replaces: "Run | None" = None

    @property
    def settings(self) -> dict[str, str]:
        """Its flags, with what it was seen to run with where no flag says."""
        if self.frame is None:
            return self.launch.flags
        flags = {name: value for name, value in self.frame.flags.items() if name != "--port"}
        flags |= self.launch.environment or {}
        if self.launch.kind == "ollama":
            flags.pop("--model", None)  # a blob's digest: the name says more
            if self.frame.model:
                flags["--model"] = self.frame.model
            if self.frame.context_tokens:
                flags["--ctx-size"] = str(self.frame.context_tokens)
        return flags


class RunHistory:
    def __init__(self) -> None:
        self._runs: deque[Run] = deque()

    def begin(self, launch: Launch, now: float) -> Run:
        run = Run(launch, began_at=now, seen_at=now)
        self._runs.append(run)
        for old in [run for run in self._runs if run.ended][:-KEPT_RUNS]:
            self._runs.remove(old)
        return run

    def loads_by(self, launch: Launch) -> tuple[Run, ...]:
        """The runs of this server's manager and of all that it has started."""
        manager = launch.manager_pid or launch.pid
        if manager is None:
            return ()
        return tuple(r for r in self._runs if manager in (r.launch.manager_pid, r.launch.pid))

    def record(self, run: Run, frame: ServerFrame, now: float) -> Comparison | None:
        """Note the run's state, and compare it with the run that it replaced."""
        run.seen_at = now
        if frame.model is None or frame.phase == "loading":
            return None
        if run.frame is None:
            run.replaces = self._predecessor(run, frame)
        if frame.phase != "sleeping" or run.frame is None:
            run.frame = frame
        if run.replaces is None:
            return None
        run.replaces.replaces = None  # or every run since the start would stay in memory
        return _compare(run.replaces, run)

    def _predecessor(self, run: Run, frame: ServerFrame) -> Run | None:
        for old in reversed(self._runs):
            if old.ended and old.frame and old.launch.kind == run.launch.kind:
                unmanaged = run.launch.manager_pid is None
                if old.frame.model == frame.model or (
                    unmanaged and old.frame.address == frame.address
                ):
                    return old
        return None


def changed_settings(before: Run, after: Run) -> dict[str, tuple[str | None, str | None]]:
    old, new = before.settings, after.settings
    return {
        name: (old.get(name), new.get(name))
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    }


def _compare(before: Run, after: Run) -> Comparison | None:
    old, new = before.frame, after.frame
    if old is None or new is None:
        return None

    def measure(of: Callable[[ServerFrame], float | None]) -> Measure:
        return Measure(of(old), of(new))

    def placed(of: Callable[[Placement], float | None]) -> Measure:
        return measure(lambda frame: of(frame.placement) if frame.placement else None)

    at_like_depth = _at_like_size(old, new, lambda r: r.decode_tokens_per_s, _decode_depth)
    like_depth = at_like_depth.before is not None
    at_any_depth = measure(lambda frame: frame.recent_tokens_per_s.get("decode"))
    return Comparison(
        changed_flags=changed_settings(before, after),
        prefill_tokens_per_s=measure(_prefill_speed),
        decode_tokens_per_s=at_like_depth if like_depth else at_any_depth,
        first_token_s=_at_like_size(old, new, lambda r: r.first_token_s, _prompt_size),
        gpu_layers=placed(lambda placement: placement.gpu_layers),
        cpu_weight_bytes=placed(lambda placement: placement.cpu_weight_bytes),
        like_depth=like_depth,
    )


def _prefill_speed(frame: ServerFrame) -> float | None:
    timed = (r for r in frame.requests if (r.prefilled_tokens or 0) >= TIMED_PREFILL_TOKENS)
    typical = _median(request.prefill_tokens_per_s for request in timed)
    return typical or frame.recent_tokens_per_s.get("prefill")


def _at_like_size(old: ServerFrame, new: ServerFrame, figure: _Figure, size: _Figure) -> Measure:
    """The figure's median in each run, over the requests with a counterpart in the other."""

    def sized(frame: ServerFrame) -> list[tuple[float, float]]:
        pairs = ((size(request), figure(request)) for request in frame.requests)
        return [(length, value) for length, value in pairs if length and value is not None]

    def median(own: list[tuple[float, float]], other: list[tuple[float, float]]) -> float | None:
        return _median(
            value
            for length, value in own
            if any(max(length, like) <= LIKE_RATIO * min(length, like) for like, _ in other)
        )

    before, after = sized(old), sized(new)
    return Measure(median(before, after), median(after, before))


def _decode_depth(request: Request) -> int | None:
    if request.context_used_tokens is None:
        return None
    return max(request.context_used_tokens - (request.decoded_tokens or 0) // 2, SHALLOW_TOKENS)


def _prompt_size(request: Request) -> int:
    """Prompts of unknown size can only be taken as alike, and tiny ones all cost the same."""
    return max(request.prefilled_tokens or 0, TIMED_PREFILL_TOKENS)


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(statistics.median(known), 2) if known else None
