"""Before and after a restart that this monitor did not see."""

from spilltop.diagnosis.frame import ServerFrame
from spilltop.diagnosis.frame.comparison import Comparison
from spilltop.diagnosis.frame.memory import Placement
from spilltop.diagnosis.frame.phase import WorkPhase
from spilltop.diagnosis.frame.request import Request
from spilltop.diagnosis.history.changes import changed_flags, changed_variables, changes, setup_of
from spilltop.diagnosis.history.summary import is_process
from spilltop.diagnosis.runs.comparison import compare
from spilltop.probes.readings.past import PastRun
from spilltop.probes.readings.sample import Server


def compare_with_past(server: Server, frame: ServerFrame) -> Comparison | None:
    """With the server's remembered run before, unless it was just the same. `frame` has its id."""
    launch = server.launch
    others = (
        run for run in server.past or () if not is_process(run, launch.pid, launch.started_at)
    )
    old = next((run for run in others if run.server_id == frame.id), None)
    if old is None:
        return None
    setup = setup_of(server, (), frame.backend, frame.placement, frame.context_tokens)
    settings = changed_flags(old.setup, setup) + changed_variables(old.setup, setup)
    changed = {name: (before, after) for name, before, after in settings}
    if (old.model, old.quant) != (frame.model, frame.quant):
        paths = old.setup.flags.get("--model"), launch.flags.get("--model")
        by_name = launch.traits.has_daemon or paths[0] == paths[1]
        changed["--model"] = (old.model, frame.model) if by_name else paths
    if not (changed or changes(old.setup, setup)):
        return None
    return compare(_as_frame(old, frame), frame, changed)


def _as_frame(run: PastRun, like: ServerFrame) -> ServerFrame:
    """As much of one as a comparison reads."""
    decodes = (
        Request(
            t.task,
            t.start_time,
            decoded_tokens=t.tokens,
            context_used_tokens=t.depth_tokens + t.tokens // 2,
            decode_tokens_per_s=t.tokens_per_s,
        )
        for t in run.decode
    )
    prefills = (
        Request(
            t.task,
            t.start_time,
            prefilled_tokens=t.tokens,
            prefill_tokens_per_s=t.tokens_per_s,
            first_token_s=t.seconds,
        )
        for t in run.prefill
    )
    speeds: dict[WorkPhase, float | None] = {
        "decode": run.last_decode_tokens_per_s,
        "prefill": run.last_prefill_tokens_per_s,
    }
    return ServerFrame(
        pid=run.pid,
        kind=run.kind,
        verdict=like.verdict,
        requests=(*decodes, *prefills),
        recent_tokens_per_s={phase: speed for phase, speed in speeds.items() if speed},
        placement=Placement(run.setup.gpu_layers, None, run.cpu_weight_bytes, "flags"),
    )
