"""The memory model, against what a real llama-server reserves for models of full size."""

import pytest

from tests.support.llama_server import rpc_device
from tests.support.reserved import CASES, modelled, reserved


@pytest.fixture(scope="module")
def devices():
    with rpc_device() as (_, first), rpc_device() as (_, second):
        yield first, second


@pytest.mark.parametrize("case", CASES, ids=str)
def test_weights_and_cache_are_exact_and_compute_is_never_under(tmp_path, devices, case):
    words = case.words(tmp_path)
    on_devices, in_ram = reserved(words, devices[: case.devices])
    ours, ours_in_ram = modelled(words, case.devices)
    for (weights, cache, compute), real in zip(
        ours or [ours_in_ram], on_devices or [in_ram], strict=True
    ):
        assert (weights, cache) == pytest.approx(real[:2], rel=0.02, abs=1)
        assert real[2] <= compute <= 1.25 * real[2]
    assert ours_in_ram[1] == pytest.approx(in_ram[1], rel=0.02, abs=1)
    assert ours_in_ram[2] >= in_ram[2]
