"""Every rule. Each folder lists its own, in the order that breaks a tie for the verdict."""

from spilltop.diagnosis.rules import cpu, gpu, history, memory, requests, speed
from spilltop.diagnosis.rules.base import rules_in

RULES = rules_in(memory, gpu, cpu, requests, history, speed)
