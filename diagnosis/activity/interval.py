"""Turns two Samples into the Moment between them."""

from dataclasses import dataclass

from spilltop.diagnosis.activity import rates
from spilltop.diagnosis.activity.moment import Moment
from spilltop.diagnosis.frame.machine import HostFrame, Pressure
from spilltop.probes.readings.sample import Sample, Server
from spilltop.probes.readings.system import Process, Resource


@dataclass(frozen=True)
class Interval:
    """What is the same for every server."""

    sample: Sample
    duration_s: float
    host: HostFrame | None
    pressure: dict[Resource, Pressure]


def interval_between(before: Sample, after: Sample) -> Interval:
    seconds = max(after.taken_at - before.taken_at, 0.0)
    if after.host is None:
        return Interval(after, seconds, None, {})
    old, new = before.host or after.host, after.host
    host = HostFrame(
        cpu_name=new.processor.name,
        cpus=new.processor.logical_cpus,
        cpus_used=rates.rate(old.cpu_busy_s, new.cpu_busy_s, seconds),
        ram_total_bytes=new.ram_total_bytes,
        ram_available_bytes=new.ram_available_bytes,
        swap_used_bytes=new.swap_used_bytes,
        paging=rates.paging(old.paging, new.paging, seconds),
    )
    return Interval(after, seconds, host, rates.pressure(old.pressure, new.pressure, seconds))


def moment_between(before: Server | None, after: Server, interval: Interval) -> Moment:
    """All of the Moment but what depends on the phase."""
    seconds = interval.duration_s if before else 0.0
    before = before or after
    host = interval.host or HostFrame()
    cpu, busy_threads = rates.cpu_use(before, after, seconds)
    pressure, paging, throttled_share = interval.pressure, host.paging, None
    if (old := before.cgroup) and (new := after.cgroup):
        pressure = rates.pressure(old.pressure, new.pressure, seconds) or pressure
        if new.paging.refaulted_bytes is not None:
            paging = rates.paging(old.paging, new.paging, seconds)
        if old.quota and new.quota:
            throttled_share = rates.ratio(
                rates.rise(old.quota.throttled_periods, new.quota.throttled_periods),
                rates.rise(old.quota.periods, new.quota.periods),
            )
    others = growth = None
    if host.cpus_used is not None and cpu.cpus_used is not None:
        others = max(host.cpus_used - cpu.cpus_used, 0.0)
    resident_before, resident = _resident_bytes(before.process), _resident_bytes(after.process)
    if seconds and resident is not None and resident_before is not None:
        growth = (resident - resident_before) / seconds
    return Moment(
        duration_s=interval.duration_s,
        phase="unknown",
        gpus={gpu.card.index: gpu for gpu in interval.sample.survey.gpus},
        cpu=cpu,
        busy_threads=busy_threads,
        others_cpus_used=others,
        throttled_share=throttled_share,
        pressure=pressure,
        paging=paging,
        resident_growth_bytes_per_s=growth,
        host=interval.sample.host,
        cgroup=after.cgroup,
        server=after,
        time=interval.sample.wall_time,
    )


def _resident_bytes(process: Process | None) -> int | None:
    return rates.total([process.anonymous_bytes, process.file_bytes]) if process else None
