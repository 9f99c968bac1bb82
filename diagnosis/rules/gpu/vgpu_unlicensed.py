"""NVIDIA's driver slows a virtual GPU that holds no licence."""

from spilltop.diagnosis.advice.fix import Fix
from spilltop.diagnosis.rules.base import CLEAR, Answer, Firing, Rule
from spilltop.diagnosis.rules.case import Case
from spilltop.diagnosis.text import plain


def judge(case: Case) -> Answer:
    virtual = [gpu for gpu in case.survey.gpus if gpu.licensed is not None]
    if not virtual:
        return None
    card = next((gpu.card for gpu in virtual if not gpu.licensed), None)
    if card is None:
        return CLEAR
    return Firing(
        "critical",
        f"GPU {card.index} is a vGPU with no licence",
        (f"the driver holds {plain(card.name)} to idle speed from 20 minutes after boot",),
        (
            Fix(
                "mend its licence token; this says why it fails:",
                command="journalctl -u nvidia-gridd",
            ),
        ),
    )


RULE = Rule("vgpu-unlicensed", "UNLICENSED", judge, slows_decode=True)
