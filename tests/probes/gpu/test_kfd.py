import pytest

from spilltop.probes.gpu.backend import Interest
from spilltop.probes.gpu.drm import DrmBackend
from tests.support.sysfs import add_card, write

APU = {"hwmon/hwmon0/in1_label": "vddnb"}
ASLEEP = {"power/runtime_status": "suspended"}


@pytest.mark.parametrize(
    ("gfx", "bits", "mhz", "files", "published_gb_per_s"),
    [
        pytest.param(110000, 384, 1249, ASLEEP, 960, id="RX 7900 XTX"),
        pytest.param(100300, 256, 0, {"pp_dpm_mclk": "1: 1000Mhz *"}, 512, id="RX 6900 XT"),
        pytest.param(80003, 256, 1750, {}, 224, id="RX 580"),
        pytest.param(90008, 4096, 1200, {}, 1229, id="MI100"),
        pytest.param(90402, 8192, 1300, {}, 5300, id="MI300X"),
        pytest.param(110501, 256, 1000, APU, 256, id="Strix Halo"),
        pytest.param(110003, 128, 2800, APU, 89.6, id="Phoenix with DDR5"),
    ],
)
def test_bandwidth_is_the_published_one(tmp_path, gfx, bits, mhz, files, published_gb_per_s):
    add_card(tmp_path, "amd", "amdgpu", files)
    node = {
        "properties": f"gfx_target_version {gfx}\ndrm_render_minor 128",
        "mem_banks/0/properties": f"width {bits}\nmem_clk_max {mhz}",
    }
    write(tmp_path / "sys/class/kfd/kfd/topology/nodes/1", node)
    card = DrmBackend(tmp_path).read(Interest()).gpus[0].card
    assert card.bandwidth_bytes_per_s == pytest.approx(published_gb_per_s * 1e9, rel=0.01)
    assert (card.pci_id, card.memory_bus_bits) == ("1002:744c", bits)
