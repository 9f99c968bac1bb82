"""What the rules about CPU threads share."""

from spilltop.diagnosis.rules.case import Case


def busy_threads(case: Case) -> int | None:
    """The threads that share the work. A GPU driver's own are not the user's to set."""
    measured = case.evidence.work.median(lambda moment: moment.busy_threads)
    if measured is None:
        return None
    flags = case.server.launch.flags
    asked = [flags.get("--threads", ""), flags.get("--threads-batch", "1")]
    if all(value.isdecimal() and len(value) < 6 and int(value) for value in asked):
        return min(round(measured), max(map(int, asked)))
    return round(measured)


def thread_flags(count: int) -> dict[str, str | int]:
    return {"--threads": count, "--threads-batch": count}
