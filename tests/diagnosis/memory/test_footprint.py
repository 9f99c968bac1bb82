from dataclasses import replace

import pytest
from msgspec.structs import replace as replace_fields

from spilltop.diagnosis.memory.settings import settings_of
from spilltop.diagnosis.text import GIB, MIB
from spilltop.probes.readings.api import Api, Claim, Props
from spilltop.probes.readings.gpu import GpuProcess
from spilltop.probes.readings.log import Buffer, Load, Log, LoggedDevice
from spilltop.probes.readings.model import MappedRange
from spilltop.probes.readings.sample import Launch, Server
from tests.support import blueprints as b
from tests.support.rigs import PID, flags_of, rig


def placed(setup):
    placement = setup.footprint.placement
    return placement.gpu_layers, placement.source, placement.estimate


def mapped_whole(setup):
    model = setup.server.model
    end = model.tensors[-1].offset + model.tensors[-1].size_bytes
    return setup.with_image(ranges=(MappedRange(model.files[0], 0, end),))


@pytest.mark.parametrize("layers", [1, 2, 32, 40, 41])
def test_the_mapping_alone_gives_the_exact_layers(layers):
    setup = replace(rig(b.QWEN3_14B, "-c 8192", layers=layers), gpus=())
    assert placed(setup) == (layers, "mapping", False)
    assert setup.footprint.backend == "CUDA"


@pytest.mark.parametrize(("line", "source"), [("", "devices"), ("--device none", "flags")])
def test_an_output_layer_that_the_cpu_has_repacked_is_not_on_a_gpu(line, source):
    repacked = rig(b.QWEN3_14B, line, layers=1).server.image.ranges
    setup = rig(b.QWEN3_14B, line, layers=0).with_image(ranges=repacked)
    if line:
        setup = setup.with_image(devices=("/dev/nvidia0",)).with_gpus(
            processes=None, vram_used_bytes=GIB
        )
    assert placed(setup) == (0, source, False)


def test_an_older_build_keeps_the_output_layer_on_the_cpu():
    setup = rig(b.QWEN3_14B, "-c 8192 -ngl 40", layers=41)
    (span,) = setup.server.image.ranges
    setup = setup.with_image(ranges=(replace_fields(span, start=0),))
    assert placed(setup) == (40, "mapping", False)
    assert setup.footprint.placement.cpu_weight_bytes == 151936 * 5120 // 256 * 210 + 5120 * 4


def test_lookup_tables_take_ram_but_are_not_offload():
    footprint = rig(b.GEMMA3N_E4B, "-c 8192").footprint
    assert footprint.placement.cpu_weight_bytes == 0
    assert footprint.memory.ram.weight_bytes > 2.5 * GIB


def test_expert_offload_is_narrowed_by_the_flags():
    setup = rig(b.GPT_OSS_120B, "-c 8192 -ngl 99 --n-cpu-moe 28")
    assert placed(setup) == (37, "flags", True)
    assert setup.footprint.placement.cpu_expert_layers == 28


def test_the_experts_that_fit_moved_are_counted_from_the_vram():
    setup = rig(b.GPT_OSS_120B, "-c 8192", last_experts=25)
    assert placed(setup) == (37, "vram", True)
    assert setup.footprint.placement.cpu_expert_layers == 25


@pytest.mark.parametrize("hide", [{"ranges": ()}, None])
def test_without_a_mapping_the_flags_or_the_vram_decide(hide):
    def hidden(setup):
        return setup.with_image(**hide) if hide else setup.with_server(image=None)

    assert placed(hidden(rig(b.QWEN3_14B, "-c 8192 -ngl 20"))) == (20, "flags", True)
    assert placed(hidden(rig(b.QWEN3_14B, "-c 8192", layers=30))) == (30, "vram", True)
    assert placed(hidden(rig(b.QWEN3_14B, "-c 8192", extra_gib=-0.5))) == (41, "vram", True)


def test_a_file_that_stays_mapped_after_its_upload_is_no_fallback():
    setup = mapped_whole(rig(b.QWEN3_14B, "-c 8192"))
    assert placed(setup) == (41, "vram", True)
    lazy = replace(setup, gpus=()).with_launch(flags={"--lazy-mode": "on"})
    assert lazy.footprint.placement.cpu_weight_bytes == 0


@pytest.mark.parametrize("state", ["loading", "connecting", "sleeping"])
def test_the_mapping_means_nothing_until_the_model_is_loaded(state):
    setup = mapped_whole(rig(b.QWEN3_14B, "-c 8192")).with_server(api=Api(state))
    assert setup.footprint.placement is None


def test_the_log_gives_exact_figures_and_its_buffers_outrank_its_layer_count():
    setup = rig(b.MOE, "-c 8192").with_server(image=None)
    buffers = (
        Buffer("weights", "CPU_Mapped", int(109.72 * MIB), False),
        Buffer("weights", "Vulkan0", int(37.44 * MIB), True),
        Buffer("kv", "Vulkan0", 32 * MIB, True),
        Buffer("compute", "Vulkan0", 26 * MIB, True),
    )
    logged = setup.with_server(log=Log(Load(buffers, offloaded_layers=9, total_layers=9)))
    footprint = logged.footprint
    assert placed(logged) == (9, "log", False)
    assert footprint.placement.cpu_weight_bytes / MIB == pytest.approx(109.72 - 37.44, abs=0.01)
    assert (footprint.backend, footprint.memory.estimate) == ("Vulkan", False)
    no_gpu = setup.with_server(log=Log(Load(buffers[:1], offloaded_layers=9, total_layers=9)))
    assert placed(no_gpu) == (0, "log", False)


def test_ollamas_claim_is_believed_only_as_far_as_the_vram_bears_it_out():
    whole = Claim(10 * GIB, 10 * GIB)
    assert placed(rig(b.QWEN3_14B, "-c 8192 -np 1").as_ollama(whole)) == (41, "ollama", False)
    assert placed(rig(b.QWEN3_14B, "-np 1", layers=0).as_ollama(whole)) == (0, "devices", False)
    assert placed(rig(b.QWEN3_14B, "-np 1", layers=10).as_ollama(whole)) == (10, "vram", True)


def test_a_remote_ollama_has_only_its_claim():
    server = Server(Launch("ollama"), api=Api("ready", Props(claim=Claim(10 * GIB, 6 * GIB))))
    footprint = replace(rig(b.TINY, ""), server=server, gpus=()).footprint
    assert (footprint.placement.cpu_weight_bytes, footprint.memory.claimed_gpu_share) == (
        4 * GIB,
        0.6,
    )


def test_a_card_that_holds_only_a_context_is_not_in_use():
    setup = rig(b.QWEN3_14B, "-c 8192", (24, 24))
    assert setup.footprint.gpu_indices == (0, 1)
    opened = replace_fields(setup.gpus[0], processes=(GpuProcess(PID, "x", 256 * MIB),))
    assert replace(setup, gpus=(opened, setup.gpus[1])).footprint.gpu_indices == (1,)


@pytest.mark.parametrize("processes", [None, (), (GpuProcess(99999, None, 10 * GIB),)])
def test_a_server_that_the_driver_does_not_name_is_still_found_on_its_gpu(processes):
    setup = rig(b.QWEN3_14B, "-c 8192").with_gpus(processes=processes).with_server(image=None)
    assert setup.footprint.gpu_indices == (0,)
    assert setup.footprint.memory.vram_held_bytes is None
    assert setup.footprint.placement.cpu_weight_bytes == 0


def test_what_the_model_does_not_explain_is_not_offered_as_room():
    plain = rig(b.QWEN3_14B, "-c 8192 -ngl 20").footprint.room
    with_projector = rig(b.QWEN3_14B, "-c 8192 -ngl 20", extra_gib=2).footprint.room
    assert plain.gpu_bytes[0] - with_projector.gpu_bytes[0] == pytest.approx(2 * GIB, rel=0.05)


def test_with_no_readable_gpu_the_room_comes_from_the_log_or_from_fit():
    setup = replace(rig(b.DENSE, "-c 65536", layers=18), gpus=())
    footprint = setup.footprint
    assert footprint.room.source == "fit"
    assert footprint.room.gpu_bytes == (footprint.memory.vram.total_bytes + GIB,)
    log = Log(Load(devices=(LoggedDevice("Vulkan0", free_bytes=2 * GIB),)))
    assert setup.with_server(log=log).footprint.room.source == "log"
    seeing = setup.with_server(log=log).with_launch(flags=flags_of("-c 65536 --mmproj eyes.gguf"))
    assert seeing.footprint.room.gpu_bytes == (footprint.memory.vram.total_bytes,)
    assert setup.with_launch(flags=flags_of("-ngl 18")).footprint.room is None


@pytest.mark.parametrize(
    ("kind", "line", "props", "expected"),
    [
        ("llama.cpp", "", Props(slots=4, slot_context_tokens=35328), (35328, 4, True)),
        ("llama.cpp", "-np 4", Props(slots=4, slot_context_tokens=8192), (32768, 4, False)),
        ("llama.cpp", "-c 200000", Props(slots=4, slot_context_tokens=40960), (200000, 4, True)),
        ("llama.cpp", "", Props(), (None, 1, True)),
        ("ollama", "-np 8 -c 4096", Props(slot_context_tokens=4096), (32768, 8, False)),
    ],
)
def test_the_context_is_the_total_over_all_slots(kind, line, props, expected):
    found = settings_of(Server(Launch(kind, PID, flags=flags_of(line)), api=Api("ready", props)))
    assert (found.context_tokens, found.slots, found.kv_unified) == expected
