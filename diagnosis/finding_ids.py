"""The id of every finding: the rules', and those about a server that has gone."""

from spilltop.diagnosis.rules.listed import RULES
from spilltop.diagnosis.runs.oom_kills import OOM_KILLED

FINDING_IDS = sorted([OOM_KILLED, *(rule.id for rule in RULES)])
