"""CPU, memory and terminal output, beside the other monitors and on the same server."""

import time
from contextlib import ExitStack

from benchmarks.cost import rivals
from benchmarks.cost.meter import Cost, costs
from benchmarks.cost.results import Result, Target, table
from benchmarks.cost.rig import ONE_CORE_SPARE, Rig, spilltop
from tests.support.load import working

WARM_UP_S = 8
WORKING_S = 60
IDLE_S = 30
SETTLING_S = 4
STREAMING_BYTES_PER_S = 12e9
MOST_RSS_MIB = 65
MOST_TIMES_NVITOP = 1.25
ANSWER_S = 10
MOST_WORKING_BYTES_PER_S = 6000
MOST_IDLE_BYTES_PER_S = 300


def measure(rig: Rig, length: float) -> Result:
    rivals.install()
    with rig.server(rig.models.dense, ONE_CORE_SPARE) as server, ExitStack() as open_panes:
        rig.show_gpus([server], busy=True)
        commands = {"spilltop": spilltop(server.pid)} | rivals.commands(server.url)
        panes = {name: open_panes.enter_context(rig.pane(line)) for name, line in commands.items()}
        tokens = round(ANSWER_S * server.complete(8, 64)["predicted_per_second"])
        with working(server, predict=min(tokens, 3000)):
            time.sleep(WARM_UP_S)
            busy = costs(panes, WORKING_S * length)
            rig.show_gpus([server], busy=True, rx=STREAMING_BYTES_PER_S)
            time.sleep(SETTLING_S)
            streaming = costs(panes, WORKING_S * length / 2)
        rig.show_gpus([server], busy=False)
        # llamastat's requests keep an idle server stirring, so it goes before the others' turn.
        idle = costs({"llamastat": panes["llamastat"]}, IDLE_S * length / 3)
        panes.pop("llamastat").close()
        time.sleep(SETTLING_S)
        idle |= costs(panes, IDLE_S * length)
    heading = ("", "CPU, working", "CPU, idle", "RSS", "Children's RSS")
    rows = [_row(name, busy[name], idle[name]) for name in commands]
    details = table((*heading, "Output, working", "Output, idle"), rows)
    return Result(details, _targets(busy, streaming, idle))


def _row(name: str, busy: Cost, idle: Cost) -> tuple[str, ...]:
    return (
        f"{name} {rivals.VERSIONS.get(name, '')}".strip(),
        f"{busy.cpu_percent:.2f}%",
        f"{idle.cpu_percent:.2f}%",
        f"{busy.rss_mib:.0f} MiB",
        f"{busy.children_rss_mib:.0f} MiB in {busy.children}" if busy.children else "none",
        f"{busy.output_bytes_per_s:.0f} B/s",
        f"{idle.output_bytes_per_s:.0f} B/s",
    )


def _targets(
    busy: dict[str, Cost], streaming: dict[str, Cost], idle: dict[str, Cost]
) -> list[Target]:
    def cpu(subject: str, among: dict[str, Cost], rival: str, most_times: float) -> Target:
        ours, theirs = among["spilltop"].cpu_percent, among[rival].cpu_percent
        measured = f"{ours / theirs:.2f} times: {ours:.2f}% against {theirs:.2f}%"
        wanted = f"at most {most_times:g} times {rival}'s"
        return Target(subject, wanted, measured, ours <= most_times * theirs)

    def output(subject: str, among: dict[str, Cost], most: int) -> Target:
        sent = among["spilltop"].output_bytes_per_s
        return Target(subject, f"under {most} B/s", f"{sent:.0f} B/s", sent < most)

    ours = busy["spilltop"]
    memory = f"{ours.rss_mib:.0f} MiB, and {ours.children_rss_mib:.0f} MiB for perf"
    return [
        cpu("CPU while working, perf included", busy, "nvitop", MOST_TIMES_NVITOP),
        cpu("The same, with heavy PCIe traffic", streaming, "llamastat", 1),
        cpu("CPU while idle", idle, "nvitop", 1),
        Target("Memory", f"{MOST_RSS_MIB} MiB at most", memory, ours.rss_mib <= MOST_RSS_MIB),
        output("Output while working", busy, MOST_WORKING_BYTES_PER_S),
        output("Output while idle", idle, MOST_IDLE_BYTES_PER_S),
    ]
