import os
import re
import shutil
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spilltop.probes.gpu import drm
from spilltop.probes.gpu.backend import Interest
from spilltop.probes.gpu.drm import DrmBackend, clients, sensors
from spilltop.probes.gpu.jetson import JetsonBackend
from spilltop.probes.readings.gpu import GpuProcess, Link, Temperature
from tests.support.sysfs import add_card, link_files, open_node, write

GIB = 1 << 30
SERVER = Interest(frozenset({42}), working=True)
MEMINFO = {"proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {40 << 20} kB"}
RADEON = {
    "mem_info_vram_vendor": "samsung",
    "mem_info_vram_total": 20 * GIB,
    "mem_info_vram_used": 19 * GIB,
    "mem_info_gtt_total": 32 * GIB,
    "mem_info_gtt_used": 14 * GIB,
    "gpu_busy_percent": 97,
    "mem_busy_percent": 6,
    "pp_dpm_sclk": "0: 500Mhz\n1: 2100Mhz *\n2: 2400Mhz",
    "hwmon/hwmon3/temp1_input": 61000,
    "hwmon/hwmon3/power1_input": 180_000_000,
    "hwmon/hwmon3/power1_cap": 230_000_000,
    "hwmon/hwmon3/power1_cap_default": 257_000_000,
    "hwmon/hwmon3/freq1_input": 2_100_000_000,
} | link_files((4, 16))


class Clock:
    now = 100.0

    def monotonic(self):
        return self.now

    def monotonic_ns(self):
        return int(self.now * 1e9)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (drm, clients, sensors):
        monkeypatch.setattr(module, "time", clock)
    return clock


def only_gpu(backend, interest=SERVER):
    (gpu,) = backend.read(interest).gpus
    return gpu


def test_a_radeon_gives_its_meters_and_its_spill(tmp_path):
    add_card(tmp_path, "amd", "amdgpu", RADEON)
    names = "1002  AMD\n\t7448  Other\n# note\n\t744c  Navi 31 [Radeon RX 7900 XT]\n1003  Next"
    write(tmp_path, {"usr/share/misc/pci.ids": f"# list\n{names}"})
    gpu = only_gpu(DrmBackend(tmp_path))
    assert (gpu.card.name, gpu.card.unified) == ("AMD Radeon RX 7900 XT", False)
    assert (gpu.sm_percent, gpu.mem_percent, gpu.temperature_c) == (97, 6, 61)
    assert (gpu.vram_free_bytes, gpu.spilled_bytes) == (GIB, 14 * GIB)
    assert (gpu.power_w, gpu.power_limit_w, gpu.card.default_power_limit_w) == (180, 230, 257)
    assert (gpu.sm_clock_mhz, gpu.card.max_sm_clock_mhz) == (2100, 2400)
    assert (gpu.pcie_rx_bytes_per_s, gpu.mem_clock_mhz) == (None, None)


@pytest.mark.parametrize(
    ("carve_out_gib", "extra"), [(1, {}), (96, {"hwmon/hwmon0/in1_label": "vddnb"})]
)
def test_an_apu_counts_gtt_as_its_own_memory(tmp_path, carve_out_gib, extra):
    pools = {"vram_total": carve_out_gib, "vram_used": 1, "gtt_total": 16, "gtt_used": 9}
    files = {f"mem_info_{pool}": size * GIB for pool, size in pools.items()}
    add_card(tmp_path, "amd", "amdgpu", files | extra | link_files((4, 16)))
    open_node(tmp_path, 42, 5, {"drm-memory-vram": "1024 MiB", "drm-memory-gtt": "8192 MiB"})
    gpu = only_gpu(DrmBackend(tmp_path))
    assert gpu.card.unified
    assert (gpu.vram_total_bytes, gpu.vram_used_bytes) == ((carve_out_gib + 16) * GIB, 10 * GIB)
    assert (gpu.spilled_bytes, gpu.link, gpu.sm_percent) == (None, None, None)
    assert gpu.processes == (GpuProcess(42, "llama-server", 9 * GIB),)


@pytest.mark.parametrize(
    ("vendor", "driver", "vendor_id", "inner"),
    [("amd", "amdgpu", "0x1002", (4, 16)), ("intel", "i915", "0x8086", (1, 1))],
)
def test_the_link_is_the_slots_and_not_that_of_the_cards_own_switch(
    tmp_path, vendor, driver, vendor_id, inner
):
    ports = [
        {"vendor": "0x8086"} | link_files((3, 4)),
        {"vendor": vendor_id} | link_files((3, 4), best=(4, 16)),
        {"vendor": vendor_id} | link_files(inner),
    ]
    add_card(tmp_path, vendor, driver, link_files(inner), ports=ports)
    gpu = only_gpu(DrmBackend(tmp_path))
    assert (gpu.link, gpu.card.slot_link, gpu.card.own_link) == (
        Link(3, 4),
        Link(3, 4),
        Link(4, 16),
    )


def test_nothing_that_would_wake_a_suspended_card_is_read(tmp_path, monkeypatch):
    card = add_card(tmp_path, "amd", "amdgpu", RADEON | {"power/runtime_status": "suspended"})
    open_node(tmp_path, 42, 5, {"drm-memory-vram": "1 MiB"})
    monkeypatch.setattr(os, "open", spy := Mock(wraps=os.open))
    backend = DrmBackend(tmp_path)
    gpu = only_gpu(backend)
    assert (gpu.state, gpu.sm_percent, gpu.vram_total_bytes) == ("suspended", None, 20 * GIB)
    opened = " ".join(os.path.relpath(call.args[0], tmp_path) for call in spy.call_args_list)
    assert "runtime_status" in opened
    assert not re.search("busy|link|_input|pp_dpm|power1|fdinfo", opened)
    write(card, {"power/runtime_status": "active"})
    assert only_gpu(backend).card.max_sm_clock_mhz == 2400


def test_an_idle_card_that_can_suspend_is_given_the_time_to(tmp_path, clock):
    idle = {"gpu_busy_percent": 0, "power/runtime_suspended_time": 5000}
    add_card(tmp_path, "amd", "amdgpu", RADEON | idle)
    backend = DrmBackend(tmp_path)
    assert only_gpu(backend, Interest()).temperature_c == 61
    clock.now += 9
    assert only_gpu(backend, Interest()).temperature_c is None
    assert only_gpu(backend, SERVER).temperature_c == 61
    clock.now += 11
    assert only_gpu(backend, Interest()).temperature_c == 61


def test_each_client_counts_once_and_only_on_its_own_card(tmp_path):
    add_card(tmp_path, "amd", "amdgpu", RADEON)
    add_card(tmp_path, "amd", "amdgpu", RADEON, bus_id="0000:04:00.0", node="renderD129")
    sizes = {"drm-memory-vram": "1 KiB", "drm-resident-vram": "2 MiB", "drm-resident-gtt": 4096}
    for descriptor, client in [(5, 7), (6, 7), (8, 9)]:
        open_node(tmp_path, 42, descriptor, {"drm-client-id": client} | sizes)
    used, unused = DrmBackend(tmp_path).read(SERVER).gpus
    assert used.processes == (GpuProcess(42, "llama-server", 4 << 20, 8192),)
    assert (unused.card.index, unused.processes) == (1, ())


def test_rocm_memory_comes_from_kfd_even_where_fdinfo_is_forbidden(tmp_path):
    add_card(tmp_path, "amd", "amdgpu", RADEON)
    write(tmp_path, {"proc/42/comm": "ollama"})
    backend = DrmBackend(tmp_path)
    report = backend.read(SERVER)
    assert report.gpus[0].processes is None
    assert [status.state for status in report.statuses] == ["ok", "denied"]
    kfd = {
        "topology/nodes/0/properties": "drm_render_minor 0",
        "topology/nodes/1/properties": "simd_count 168\ndrm_render_minor 128",
        "topology/nodes/1/gpu_id": 5150,
        "proc/42/vram_5150": 9 * GIB,
    }
    write(tmp_path / "sys/class/kfd/kfd", kfd)
    assert only_gpu(DrmBackend(tmp_path)).processes == (GpuProcess(42, "ollama", 9 * GIB),)


def test_i915_load_comes_from_engine_time_and_power_from_energy(tmp_path, clock):
    card = add_card(tmp_path, "intel", "i915", {"drm/card1/gt_act_freq_mhz": 2400})
    backend = DrmBackend(tmp_path)

    def after_a_second(busy_s, joules):
        clock.now += 1
        engine = {"drm-engine-compute": f"{int(busy_s * 1e9)} ns", "drm-engine-capacity-compute": 2}
        open_node(tmp_path, 42, 5, {"drm-client-id": 1, "drm-total-local0": "3 MiB"} | engine)
        write(card, {"hwmon/hwmon2/energy1_input": joules * 1_000_000})
        gpu = only_gpu(backend)
        assert (gpu.processes[0].vram_bytes, gpu.sm_clock_mhz) == (3 << 20, 2400)
        return gpu.sm_percent, gpu.power_w

    assert after_a_second(10, 500) == (None, None)
    assert after_a_second(11.5, 650) == (75, 150)
    assert after_a_second(11, 3) == (0, None)
    assert after_a_second(12, 13) == (25, 10)


def test_xe_load_comes_from_cycles_and_an_integrated_gpu_has_the_systems_memory(tmp_path):
    add_card(tmp_path, "intel", "xe", bus_id="0000:00:02.0")
    write(tmp_path, MEMINFO)
    backend = DrmBackend(tmp_path)
    for busy, total in [(100, 1000), (700, 2000)]:
        open_node(tmp_path, 42, 5, {"drm-cycles-ccs": busy, "drm-total-cycles-ccs": total})
        gpu = only_gpu(backend)
    assert (gpu.sm_percent, gpu.card.unified, gpu.vram_free_bytes) == (60, True, 40 * GIB)


def test_a_card_that_leaves_the_bus_is_lost(tmp_path):
    card = add_card(tmp_path, "amd", "amdgpu", RADEON)
    backend = DrmBackend(tmp_path)
    assert only_gpu(backend).state == "ok"
    shutil.rmtree(card)
    shutil.rmtree(tmp_path / "sys/class/drm")
    assert only_gpu(backend).state == "lost"


@pytest.mark.parametrize(("driver", "problem"), [(None, "not-loaded"), ("vfio-pci", None)])
def test_a_card_with_no_driver_is_a_problem_unless_a_virtual_machine_has_it(
    tmp_path, driver, problem
):
    add_card(tmp_path, "amd", driver)
    report = DrmBackend(tmp_path).read(SERVER)
    assert (report.gpus, report.problem) == ((), problem)


def test_a_jetson_is_read_from_sysfs(tmp_path):
    assert JetsonBackend.find(tmp_path) is None
    zone = {"sys/class/thermal/thermal_zone1/type": "gpu-thermal"}
    zone["sys/class/thermal/thermal_zone1/temp"] = 48500
    write(tmp_path, {"sys/devices/platform/gpu.0/load": 875} | zone | MEMINFO)
    gpu = only_gpu(JetsonBackend.find(tmp_path))
    assert (gpu.sm_percent, gpu.mem_percent, gpu.temperature_c) == (87.5, None, 48.5)
    assert (gpu.card.unified, gpu.vram_used_bytes) == (True, 24 * GIB)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.text(), st.text(), st.integers(0, 1 << 40))
def test_junk_around_an_fdinfo_line_changes_nothing(junk, value, kibibytes):
    values = clients.parse_fdinfo(f"{junk}\ndrm-junk:{value}\ndrm-total-vram:\t{kibibytes} KiB\n")
    assert values["drm-total-vram"] == kibibytes * 1024
    assert min(values.values()) >= 0


def test_the_sensor_nearest_to_its_own_limit_is_given(tmp_path):
    files = {}
    for n, (label, now, limit) in enumerate(
        [("edge", 70, 100), ("junction", 96, 110), ("mem", 92, 95)], 1
    ):
        values = {"label": label, "input": now * 1000, "crit": limit * 1000}
        files |= {f"hwmon/hwmon3/temp{n}_{name}": value for name, value in values.items()}
    add_card(tmp_path, "amd", "amdgpu", RADEON | files | {"pcie_replay_count": 7})
    gpu = only_gpu(DrmBackend(tmp_path))
    assert (gpu.hottest, gpu.temperature_c, gpu.pcie_replays) == (Temperature("mem", 92, 95), 70, 7)


@pytest.mark.parametrize("levels", ["0: 0Mhz *\n1: 0Mhz *", "S: 19Mhz *\n0: 615Mhz\n3: 1000Mhz"])
def test_a_top_clock_that_cannot_be_true_is_unknown(tmp_path, levels):
    add_card(tmp_path, "amd", "amdgpu", RADEON | {"pp_dpm_sclk": levels})
    assert only_gpu(DrmBackend(tmp_path)).card.max_sm_clock_mhz is None


def test_without_real_ports_a_radeon_gives_its_own_account_of_the_link(tmp_path):
    levels = "0: 2.5GT/s, x1 81Mhz \n1: 8.0GT/s, x8 619Mhz *"
    add_card(tmp_path, "amd", "amdgpu", RADEON | {"pp_dpm_pcie": levels})
    add_card(tmp_path, "intel", "xe", link_files((1, 1)), "0000:05:00.0", node="renderD129")
    radeon, arc = DrmBackend(tmp_path).read(SERVER).gpus
    assert (radeon.link, radeon.card.slot_link, arc.link) == (Link(3, 8), None, None)


def test_the_window_on_vram_is_the_largest_address_range(tmp_path):
    ranges = [(0xD0000000, 0xDFFFFFFF), (0, 0), (0xE0000000, 0xE01FFFFF)]
    text = "\n".join(f"{start:#018x} {end:#018x} {0x14220C:#018x}" for start, end in ranges)
    add_card(tmp_path, "amd", "amdgpu", RADEON | {"resource": text, "numa_node": -1})
    card = only_gpu(DrmBackend(tmp_path)).card
    assert (card.bar_bytes, card.numa_node) == (256 << 20, None)


def test_a_radeon_is_named_by_its_revision(tmp_path):
    add_card(tmp_path, "amd", "amdgpu", RADEON | {"revision": "0xcc"})
    names = "1.0.0\n744C,\tC8,\tAMD Radeon RX 7900 XTX\n744C,\tCC,\tAMD Radeon RX 7900 XT"
    write(tmp_path, {"usr/share/libdrm/amdgpu.ids": names})
    assert only_gpu(DrmBackend(tmp_path)).card.name == "AMD Radeon RX 7900 XT"


def test_what_is_evicted_is_what_was_asked_for_and_is_not_resident(tmp_path):
    add_card(tmp_path, "amd", "amdgpu", RADEON)
    sizes = {"amd-requested-vram": 9, "drm-resident-vram": 7, "drm-resident-gtt": 3}
    open_node(tmp_path, 42, 5, {k: f"{v} GiB" for k, v in sizes.items()} | {"amd-evicted-vram": 0})
    assert only_gpu(DrmBackend(tmp_path)).processes[0].evicted_bytes == 2 * GIB


@pytest.mark.parametrize(
    ("driver", "files"),
    [
        ("xe", {f"tile0/gt0/freq0/throttle/{n}": 1 for n in ("status", "reason_thermal")}),
        (
            "i915",
            {"drm/card0/gt_act_freq_mhz": 900}
            | {f"drm/card0/gt/gt0/throttle_reason_{n}": 1 for n in ("status", "thermal")},
        ),
    ],
)
def test_an_arc_gives_its_throttling_and_its_power_cap(tmp_path, driver, files):
    add_card(tmp_path, "intel", driver, files | {"hwmon/hwmon2/power1_cap": 190_000_000})
    gpu = only_gpu(DrmBackend(tmp_path))
    assert (gpu.throttles, gpu.power_limit_w) == (("thermal",), 190)
