"""More threads than cores. Every operation ends at a barrier, so all wait for the slowest."""

from spilltop.diagnosis.advice.fix import Fix
from spilltop.diagnosis.rules.base import CLEAR, TOO_LITTLE_WORK, Answer, CannotTell, Firing, Rule
from spilltop.diagnosis.rules.case import Case
from spilltop.diagnosis.rules.threads import busy_threads, thread_flags
from spilltop.diagnosis.rules.workload import latest_profile, share_of
from spilltop.diagnosis.text import counted

WAITING_CPUS = 0.5  # eight threads on two cores waited 6.0 s a second; two waited 0.02
BARRIER_SHARE = 0.5  # SMT and E-cores leave no run queue. 38% was seen at the best thread count.


def judge(case: Case) -> Answer:
    cores = case.server.cores
    if cores is None or case.traits.fills_gpu:
        return None
    if not case.evidence.work.enough:
        return TOO_LITTLE_WORK
    threads = busy_threads(case)
    if threads is None:
        return CannotTell("this system has no per-thread counters")
    if threads <= cores.performance:
        return CLEAR
    waiting = case.evidence.work.median(lambda moment: moment.cpu.cpus_waiting) or 0
    profile = latest_profile(case)
    barrier = share_of(profile, "barrier")
    evidence = []
    if waiting >= WAITING_CPUS and threads > len(cores.allowed):
        evidence.append(f"threads wait {waiting:.1f} s a second for a free CPU")
    if barrier >= BARRIER_SHARE:
        evidence.append(f"{barrier:.0%} of the CPU time is spent in barriers")
    if not evidence:
        unseen = profile is None and threads <= len(cores.allowed)
        return CannotTell("only perf shows waiting on SMT and E-cores") if unseen else CLEAR
    kind = "performance core" if cores.performance < cores.physical else "physical core"
    evidence.append(f"it may use {counted(len(cores.allowed), 'logical CPU')}")
    return Firing(
        "warning",
        f"{threads} threads fight over {counted(cores.performance, kind)}",
        tuple(evidence),
        (Fix("gives each thread a core", thread_flags(cores.performance)),),
    )


RULE = Rule(
    "threads-oversubscribed", "THREADS", judge, symptom_of=("cpu-quota",), slows_decode=True
)
