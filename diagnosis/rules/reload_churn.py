"""A manager such as Ollama keeps loading a model that it has just had."""

from spilltop.diagnosis.case import Case
from spilltop.diagnosis.rules.base import CLEAR, Answer, Firing, Fix, Rule
from spilltop.diagnosis.runs import Run, changed_settings
from spilltop.diagnosis.text import duration

RELOADS = 2
WITHIN_S = 300.0  # Ollama's default keep-alive: slower loads than this are its ordinary unloading


def judge(case: Case) -> Answer:
    if not case.loads:
        return None
    now = max(run.seen_at for run in case.loads)
    recent = [run for run in case.loads if run.frame and now - run.seen_at <= WITHIN_S]
    reloads = [
        (earlier, run)
        for index, run in enumerate(recent)
        if (earlier := _same_model(run, recent[:index]))
    ]
    if len(reloads) < RELOADS or now - reloads[-1][1].began_at > WITHIN_S:
        return CLEAR
    earlier, latest = reloads[-1]
    changes = changed_settings(earlier, latest)
    displaced = recent[recent.index(latest) - 1] is not earlier
    cause, fix = _cause(case, changes, displaced)
    span = duration(latest.began_at - reloads[0][0].began_at)
    return Firing(
        "warning",
        f"{len(reloads)} reloads in {span}: {cause}",
        tuple(_describe(*reload) for reload in reloads[-4:]),
        (fix,),
    )


def _same_model(run: Run, earlier: list[Run]) -> Run | None:
    model = run.frame and run.frame.model
    return next(
        (r for r in reversed(earlier) if r.ended and r.frame and r.frame.model == model), None
    )


def _cause(
    case: Case, changes: dict[str, tuple[str | None, str | None]], displaced: bool
) -> tuple[str, Fix]:
    ollama = case.server.launch.kind == "ollama"
    if "--ctx-size" in changes:
        one, other = changes["--ctx-size"]
        return f"the context flips between {one} and {other}", Fix(
            "make every client send the same num_ctx, or none" if ollama else "use one context size"
        )
    if changes:
        return f"{', '.join(changes)} keeps changing", Fix(
            "make every client send the same options"
        )
    if displaced:
        room = "OLLAMA_MAX_LOADED_MODELS" if ollama else "the number of loaded models"
        return "models push each other out", Fix(f"use one model, or raise {room} if both fit")
    keep = "send no keep_alive, and set OLLAMA_KEEP_ALIVE=30m" if ollama else "unload it later"
    return "the model is dropped after each use", Fix(keep)


def _describe(before: Run, after: Run) -> str:
    changes = changed_settings(before, after).items()
    changed = ", ".join(f"{name} {old} to {new}" for name, (old, new) in changes)
    return f"{after.frame and after.frame.model} loaded again, with {changed or 'nothing changed'}"


RULE = Rule("reload-churn", "RELOADS", judge, immediate=True)
