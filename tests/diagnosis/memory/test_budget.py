from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace as replace_fields

from spilltop.diagnosis.memory.budget import active_bytes, budget_of
from spilltop.diagnosis.memory.settings import settings_from
from spilltop.diagnosis.memory.shape import shape_of
from spilltop.diagnosis.memory.split import split_for
from spilltop.diagnosis.text import GIB, MIB
from tests.support import blueprints as b
from tests.support.rigs import flags_of


def planned(model, line):
    asked = settings_from(flags_of(line))
    return split_for(shape_of(model), asked), asked


def budget(blueprint, line):
    return budget_of(*planned(blueprint.reading(), line))


# The figures are those in the log of llama.cpp 9222: weights and KV in VRAM, then KV in RAM.
@pytest.mark.parametrize(
    ("blueprint", "line", "logged_mib"),
    [
        (b.DENSE, "-c 8192", (136.40, 180, 0)),
        (b.DENSE, "-c 8192 -ngl 10", (61.00, 54, 126)),
        (b.DENSE, "-c 8192 -ngl 1", (28.69, 0, 180)),
        (b.MOE, "-c 8192 --n-cpu-moe 3", (71.47, 32, 0)),
        (b.MOE, r"-c 8192 -ot blk\.[0-2]\.ffn_.*_exps=CPU,attn=Vulkan0", (71.47, 32, 0)),
        (b.MOE, "-c 32768 -ctk q8_0 -ctv q8_0", (109.72, 68, 0)),
        (b.SLIDING, "-c 8192", (30.92, 41, 0)),
        (b.SLIDING, "-c 8192 -np 2", (30.92, 36, 0)),
        (b.SLIDING, "-c 5000 -np 3 -ngl 5", (11.72, 14.25, 26.25)),
        (b.HYBRID, "-c 8192", (6.64, 14.21, 0)),
        (b.LATENT, "-c 8192 -ngl 0", (0, 0, 36)),
    ],
)
def test_weights_and_cache_are_what_the_server_logged(blueprint, line, logged_mib):
    vram, ram = budget(blueprint, line)
    sizes = (vram.weight_bytes, vram.kv_bytes, ram.kv_bytes)
    assert [size / MIB for size in sizes] == pytest.approx(logged_mib, abs=0.01)


def test_a_tied_output_is_copied_to_a_gpu_but_not_within_ram():
    file_bytes = shape_of(b.DENSE.reading()).weight_bytes
    assert budget(b.DENSE, "-ngl 0").ram.weight_bytes == file_bytes
    assert budget(b.DENSE, "-ngl 99").vram.weight_bytes == file_bytes
    assert budget(b.DENSE, "-ngl 99").ram.weight_bytes == 49152 * 576 // 32 * 34


def test_layers_that_share_a_cache_reserve_none():
    assert budget(b.GEMMA3N_E4B, "-c 8192 --swa-full").kv_bytes == 20 * 8192 * 2 * 256 * 2 * 2


def test_a_pattern_in_the_header_says_which_layers_slide():
    extra = {
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": (True, True, True, False),
        "attention.key_length_swa": 32,
    }
    layers = shape_of(replace(b.TINY, extra=extra).reading()).layers
    assert [(each.window_tokens, each.key_elements) for each in layers[2:4]] == [
        (512, 64),
        (None, 128),
    ]


def test_without_flash_attention_the_compute_buffer_grows_with_heads_and_context():
    assert budget(b.LLAMA_8B, "-c 32768 -fa off").vram.compute_bytes > 32 * 32768 * 512 * 4
    assert budget(b.LLAMA_8B, "-c 32768 -fa on").vram.compute_bytes < 400 * MIB


def test_a_token_reads_only_its_own_experts_and_no_lookup_table():
    split, asked = planned(b.GPT_OSS_120B.reading(), "-c 8192 --n-cpu-moe 28")
    gpu, cpu = active_bytes(split, asked, 0)
    assert cpu == split.cpu_weight_bytes * 4 // 128
    assert gpu < 2.2 * GIB
    # Half of the layers see all 8192 tokens, and half the last 128.
    assert active_bytes(split, asked, 8192)[0] - gpu == 18 * (8192 + 128) * 8 * 64 * 2 * 2


def test_an_unknown_architecture_says_so():
    assert shape_of(b.TINY.reading()).known
    assert not shape_of(replace(b.TINY, architecture="novel").reading()).known


@pytest.mark.parametrize(
    "pattern", ["(", "(.*)*x", ".*" * 30 + "x", "(.|.)" * 30 + "x", "a{99999999999}"]
)
def test_a_broken_or_endless_override_pattern_is_left_out(pattern):
    split, _ = planned(b.MOE.reading(), f"-ot {pattern}=CPU")
    assert split.cpu_weight_bytes == 0


ODD = st.one_of(st.integers(-2, 2**64), st.text(max_size=3), st.tuples(), st.tuples(st.integers()))
FLAGS = "-c 1 -np 1 -ngl 1 -ub 1 -b 1 -ts 1 -ot 1 -ctk 1 --n-cpu-moe 1 --fit-target 1"


@settings(derandomize=True, database=None, max_examples=60, deadline=None)
@given(
    st.dictionaries(st.sampled_from(sorted(b.HYBRID.parameters())), ODD, max_size=4),
    st.dictionaries(st.sampled_from(sorted(flags_of(FLAGS))), ODD.map(str), max_size=4),
)
def test_no_header_and_no_flags_give_a_negative_size(parameters, flags):
    model = b.HYBRID.reading()
    shape = shape_of(replace_fields(model, parameters=model.parameters | parameters))
    if shape:
        asked = settings_from(flags)
        for usage in budget_of(split_for(shape, asked), asked):
            assert min(usage.weight_bytes, usage.kv_bytes, usage.compute_bytes) >= 0
