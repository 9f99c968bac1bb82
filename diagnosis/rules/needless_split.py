"""A model that fits one GPU is spread over several, which then take turns."""

from dataclasses import replace

from spilltop.diagnosis.case import Case
from spilltop.diagnosis.memory.search import all_on_gpu, fits, is_whole
from spilltop.diagnosis.rules import memory_advice as advice
from spilltop.diagnosis.rules.base import CLEAR, Answer, CannotTell, Firing, Fix, Rule
from spilltop.diagnosis.text import plain, size

PARALLEL_MODES = ("row", "tensor", "graph")  # These make the GPUs work at once, on purpose.


def judge(case: Case) -> Answer:
    footprint = case.footprint
    split, now, room, vram = (
        footprint.split,
        footprint.settings,
        footprint.room,
        footprint.memory.vram,
    )
    if len(footprint.holdings) < 2 or now.split_mode in ("none", *PARALLEL_MODES):
        return None
    sure = all(holding.process for holding in footprint.holdings) and now.context_tokens
    if not (split and vram and room and room.source == "driver" and sure):
        return CannotTell("it takes the model's header, its context and the VRAM of each process")
    alone = replace(all_on_gpu(now), tensor_split=())
    roomy = [
        (gpu.card.bandwidth_bytes_per_s or 0, size_bytes, -place)
        for place, (gpu, size_bytes) in enumerate(zip(case.gpus, room.gpu_bytes, strict=False))
        if fits(split.shape, alone, replace(room, gpu_bytes=(size_bytes,)))
    ]
    if not roomy or not is_whole(split, now):
        return CLEAR
    place = -max(roomy)[2]
    card = case.gpus[place].card
    same_cards = len({gpu.card.name for gpu in case.gpus}) == 1
    # CUDA numbers unlike cards by speed, not by slot.
    check = "" if same_cards else " (--list-devices confirms its number)"
    return Firing(
        "info",
        f"split over {len(case.gpus)} GPUs, but its {size(vram.total_bytes)} fits on one",
        (
            advice.describe_usage("in VRAM", vram),
            *map(advice.describe_vram, case.gpus),
            "with layers split, the GPUs take turns, and each token crosses between them",
        ),
        (
            Fix(
                f"keeps it on the {plain(card.name)}{check}",
                {"--split-mode": "none", "--main-gpu": place},
            ),
            Fix(
                f"show the server only GPU {card.index}, and unset OLLAMA_SCHED_SPREAD if it is set"
            )
            if case.server.launch.kind == "ollama"
            else Fix(f"show the server only GPU {card.index}"),
        ),
    )


RULE = Rule("needless-split", "SPLIT", judge)
