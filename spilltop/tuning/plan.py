"""Which settings to measure, most promising first, as the time may run out at any point."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import ceil

from spilltop.diagnosis.memory.budget import budget_of
from spilltop.diagnosis.memory.room import Room
from spilltop.diagnosis.memory.search import best_placement, fitted
from spilltop.diagnosis.memory.settings import ALL_LAYERS, Settings
from spilltop.diagnosis.memory.shape import Shape
from spilltop.diagnosis.memory.split import split_for
from spilltop.diagnosis.speed.setup import USUAL_GPU, USUAL_HOST, Missing, Setup
from spilltop.probes.readings.gpu import Gpu
from spilltop.probes.readings.system import Cores, Host
from spilltop.tuning.choice import Candidate, Choice, Trial, Workload, choose

LEAST_KEPT_DECODE = 0.6
"""A batch that is expected to leave less of the decode speed is not worth a run."""
LIKE_DECODE = 0.9
"""A thread count that is expected to leave less is tried last."""
RETREATS = 2
RETREAT_SHARE = 0.05
"""Of the layers, moved off the GPU after a run that was out of memory."""

# Prefill copies the CPU's weights to the GPU once for each micro-batch, so the largest gains most.
_UBATCHES_WITH_SPILL = (8192, 2048, 4096, 1024, 512, 256)
_UBATCHES_ON_GPU = (2048, 1024, 512, 256)
_UBATCHES_ON_CPU = (512, 256)


@dataclass(frozen=True)
class Machine:
    room: Room
    ram_bytes: int
    cores: int
    """Physical cores that the benchmark may use."""
    cpus: int
    host: Host = USUAL_HOST
    gpus: tuple[Gpu, ...] = ()
    """Where the driver shows none, an ordinary card stands in for each one in `room`."""

    def decode_speed(self, shape: Shape, settings: Settings, threads: int, depth: int) -> float:
        """As the token budget expects it. 1 for every setting, where that cannot tell."""
        gpus = self.gpus or (USUAL_GPU,) * len(self.room.gpu_bytes)
        cores = Cores((), self.cores, self.cores)
        flags = {"--threads": str(threads)}
        setup = Setup(split_for(shape, settings), settings, self.host, gpus, flags, cores)
        budget = setup.budget(depth)
        return 1 if isinstance(budget, Missing) else budget.tokens_per_s


@dataclass(frozen=True)
class Plan:
    shape: Shape
    workload: Workload
    layouts: tuple[Settings, ...]
    """Batch sizes, each with the placement that leaves room for it. The baseline is first."""
    pruned: tuple[str, ...]
    """What was left out, and why."""
    threads: tuple[int, ...]
    """The baseline's count is first."""


def make_plan(
    shape: Shape,
    asked: Settings,
    machine: Machine,
    *,
    threads: int | None = None,
    prompt_tokens: int | None = None,
    reply_tokens: int,
) -> Plan:
    """The baseline is `asked` and `threads`, with the best placement where that names none."""
    by_hand = bool(machine.room.gpu_bytes) and (asked.gpu_layers is not None or asked.n_cpu_moe > 0)
    kept = fitted(shape, _explicit(shape, asked), machine.room) if by_hand else None
    best = best_placement(shape, asked, machine.room)
    baseline = kept or best
    pruned = (
        ["the placement that you gave: it does not fit in VRAM"] if by_hand and not kept else []
    )

    ubatches, usual_prompt = _ubatches(shape, best)
    prompt = min(prompt_tokens or usual_prompt, asked.slot_context_tokens or usual_prompt)
    layouts = {_signature(shape, layout): layout for layout in (baseline, best)}

    def decode_speed(layout: Settings, count: int = machine.cores) -> float:
        return machine.decode_speed(shape, layout, count, depth=reply_tokens // 2)

    ram_bytes = max(machine.ram_bytes, needed_ram_bytes(shape, baseline))
    for ubatch in (size for size in ubatches if size <= prompt):
        sized = replace(asked, ubatch=ubatch, batch=max(asked.batch, ubatch))
        layout = best_placement(shape, sized, machine.room)
        if layout.gpu_layers == 0 != best.gpu_layers:
            pruned.append(f"-ub {ubatch}: its buffers leave no VRAM for the model")
        elif needed_ram_bytes(shape, layout) > ram_bytes:
            pruned.append(f"-ub {ubatch}: what it moves to the CPU does not fit in RAM")
        elif (kept_speed := decode_speed(layout) / decode_speed(best)) < LEAST_KEPT_DECODE:
            pruned.append(f"-ub {ubatch}: making room would cost {1 - kept_speed:.0%} of decode")
        else:
            layouts.setdefault(_signature(shape, layout), layout)

    counts = [threads or machine.cores]
    if _spills(shape, best):
        # Decode often peaks below the core count, as RAM is the limit, and prefill above it.
        others = filter(
            None, (machine.cores, machine.cores // 2, machine.cpus, machine.cores * 3 // 4)
        )
        fastest = decode_speed(best)
        counts += sorted(others, key=lambda n: decode_speed(best, n) < LIKE_DECODE * fastest)
    return Plan(
        shape,
        Workload(prompt, reply_tokens),
        tuple(layouts.values()),
        tuple(pruned),
        tuple(dict.fromkeys(counts)),
    )


def remaining(plan: Plan, trials: Sequence[Trial]) -> list[Candidate]:
    """What is still to run, in order, as far as the trials so far can tell."""
    done = {trial.candidate: trial for trial in trials}
    choice = choose(trials, plan.workload)
    layouts = [new for layout in plan.layouts if (new := _untried(plan, layout, done))]
    if trials and not choice and not layouts:
        return []
    # Thread counts stay with the layout that they began on, or they could not be compared.
    varied = [candidate for candidate in done if candidate.threads != plan.threads[0]]
    leader = choice.layout.candidate.settings if choice else plan.layouts[0]
    settings = varied[0].settings if varied else leader
    threads = [new for count in plan.threads[1:] if (new := Candidate(settings, count)) not in done]
    cpu_only = plan.layouts[0].gpu_layers == 0
    first_pass = threads + layouts if choice and cpu_only else layouts + threads
    if first_pass or not choice:
        return first_pass
    runs = [trial.candidate for trial in trials]
    return [candidate for candidate in _close_candidates(choice) if runs.count(candidate) == 1]


def needed_ram_bytes(shape: Shape, settings: Settings) -> int:
    return budget_of(split_for(shape, settings), settings).ram.total_bytes


def _explicit(shape: Shape, settings: Settings) -> Settings:
    return replace(
        settings,
        gpu_layers=ALL_LAYERS if settings.gpu_layers is None else settings.gpu_layers,
        n_cpu_moe=min(settings.n_cpu_moe, len(shape.layers) - 1) if shape.has_experts else 0,
    )


def _ubatches(shape: Shape, settings: Settings) -> tuple[tuple[int, ...], int]:
    """The sizes worth trying, and a prompt that fills them without taking all day."""
    if settings.gpu_layers == 0:
        return _UBATCHES_ON_CPU, 512
    if _spills(shape, settings):
        return _UBATCHES_WITH_SPILL, 8192 if shape.has_experts else 4096
    return _UBATCHES_ON_GPU, 2048


def _spills(shape: Shape, settings: Settings) -> bool:
    return split_for(shape, settings).cpu_weight_bytes > 0


def _signature(shape: Shape, settings: Settings) -> object:
    """The same for `-ngl 99` and `-ngl 999`."""
    return settings.ubatch, split_for(shape, settings)


def _untried(plan: Plan, layout: Settings, done: dict[Candidate, Trial]) -> Candidate | None:
    for settings in islice(_smaller_layouts(plan.shape, layout), 1 + RETREATS):
        candidate = Candidate(settings, plan.threads[0])
        if candidate not in done:
            return candidate
        if not done[candidate].out_of_memory:
            break
    return None


def _smaller_layouts(shape: Shape, settings: Settings) -> Iterator[Settings]:
    """The settings, then ever less on the GPU."""
    total = len(shape.layers)
    step = ceil(RETREAT_SHARE * total)
    yield settings
    while layers := len(split_for(shape, settings).on_gpu):
        if shape.has_experts and settings.n_cpu_moe < total - 1:
            settings = replace(settings, n_cpu_moe=min(settings.n_cpu_moe + step, total - 1))
        else:
            settings = replace(settings, gpu_layers=max(layers - step, 0))
        yield settings


def _close_candidates(choice: Choice) -> list[Candidate]:
    """Both sides of each win run again, in case a cold cache or a warming GPU decided it."""
    trials = [choice.baseline, choice.layout] if choice.layout != choice.baseline else []
    if choice.prefill_winner or choice.decode_winner:
        trials += filter(
            None, (choice.thread_baseline, choice.prefill_winner, choice.decode_winner)
        )
    return list(dict.fromkeys(trial.candidate for trial in trials))
