"""Advice that removes a flag or touches a variable reaches the finding as data."""

from spilltop.probes.readings.log import Load, LoggedRequest
from tests.support import blueprints as b
from tests.support.rigs import meters, rig


def test_a_variable_that_hides_the_gpu_is_unset():
    setup = rig(b.QWEN3_14B, "-c 8192", layers=0)
    finding = setup.with_launch(environment={"CUDA_VISIBLE_DEVICES": ""}).finding("cpu-fallback")
    assert finding.fix_env == {"CUDA_VISIBLE_DEVICES": None}


def test_short_prompts_are_kept_on_the_cpu_by_a_variable():
    scene = rig(b.GPT_OSS_120B, "-c 8192 -ngl 99 --n-cpu-moe 28").scene(load=Load())
    request = LoggedRequest(100_000, 0, prompt_tokens=100, cached_tokens=0)
    scene.play("prefill", gpu=meters(40, 6, 12000), logged=[request])
    assert scene.finding("pcie-bound").fix_env == {"GGML_OP_OFFLOAD_MIN_BATCH": "256"}


def test_a_larger_batch_that_moves_experts_drops_the_override_that_would_add_to_it():
    scene = rig(b.GPT_OSS_120B, r"-c 65536 -ngl 99 -ot blk\.(1?\d|2[0-4])\.ffn_.*_exps=CPU").scene()
    scene.play("prefill", gpu=meters(40, 6, 12000))
    finding = scene.finding("pcie-bound")
    assert "--n-cpu-moe" in finding.fix_flags
    assert finding.fix_remove == ("--override-tensor",)


def test_a_projector_goes_back_to_the_gpu_when_its_flag_is_removed():
    scene = rig(b.GEMMA3_27B, "-c 8192 -ngl 99 --no-mmproj-offload").scene()
    scene.play("prefill", gpu=meters(10, 2), threads=8)
    assert scene.finding("gpu-starved").fix_remove == ("--no-mmproj-offload",)


def test_layers_set_by_hand_are_raised_once_the_other_process_is_closed():
    setup = rig(b.QWEN3_14B, "-c 8192 -ngl 24", (16,), others={"python": 7})
    finding = setup.finding("vram-contention")
    assert finding.fix.startswith("close python (pid 100), then reload with -ngl 99: every layer")
    assert finding.fix_flags == ("-ngl", "99")


def test_a_server_is_shown_one_gpu_by_the_number_that_nvidia_smi_gives_it():
    setup = rig(b.LLAMA_8B, "-c 8192", (8, 24))
    hiding = "with CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES="
    assert hiding in setup.finding("needless-split").fix
    assert hiding not in setup.with_launch(supervisor="container").finding("needless-split").fix
    assert setup.as_ollama().finding("needless-split").fix_env == {"OLLAMA_SCHED_SPREAD": None}
