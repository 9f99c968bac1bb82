import json
import shlex
from dataclasses import replace

import pytest

from spilltop import model_options
from spilltop.cli import main
from spilltop.commands import fit
from spilltop.diagnosis.text import GIB, MIB
from spilltop.probes.readings.gpu import GpuSurvey
from tests.support import blueprints as b
from tests.support.models import write_model
from tests.support.rigs import rig


@pytest.fixture
def ask(capsys, monkeypatch):
    """The JSON for a model too large to write."""

    def run(blueprint, *words):
        monkeypatch.setattr(model_options, "read_model", lambda path: blueprint.reading())
        assert main(["fit", "model.gguf", "--json", *words]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_a_real_file_gets_its_budget_and_a_command_line(models, capsys):
    assert main(["fit", str(models.sliding), "--vram", "2GiB", "-c", "8192", "-fa"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[3].split()[:5] == ["VRAM", "31", "MiB", "41", "MiB"]
    assert "It fits." in lines
    assert lines[-1] == f"llama-server -m {models.sliding} -c 8192 -fa on -ngl 99"


def test_the_cache_follows_the_flags(ask):
    assert ask(b.QWEN3_14B, "--vram", "24GiB", "-c", "32768")["kv_bytes"] == 5 * GIB
    quantised = ask(b.QWEN3_14B, "--vram", "24G", "-c", "32768", "-ctk", "q8_0", "-ctv", "q8_0")
    assert quantised["kv_bytes"] == 2720 * MIB


@pytest.mark.parametrize(
    ("blueprint", "vram", "words", "advised"),
    [
        (b.QWEN3_14B, "12GiB", "-c 32768", "-ngl 99"),
        (b.LLAMA_70B, "24GiB", "", "-c 8192"),
        (b.GPT_OSS_120B, "24GiB", "-c 32768", "--n-cpu-moe"),
        (b.LLAMA_70B, "24GiB,24GiB", "-np 2", "-ngl 99"),
    ],
)
def test_what_does_not_fit_gets_a_command_that_does(ask, blueprint, vram, words, advised):
    answer = ask(blueprint, "--vram", vram, *words.split())
    assert not answer["fits"]
    assert advised in answer["command"]
    assert ask(blueprint, "--vram", vram, *shlex.split(answer["command"])[3:])["fits"]


def test_the_largest_context_is_the_last_that_fits(ask):
    largest = ask(b.QWEN3_14B, "--vram", "12GiB")["largest_context_tokens"]
    assert ask(b.QWEN3_14B, "--vram", "12GiB", "-c", str(largest))["fits"]
    assert not ask(b.QWEN3_14B, "--vram", "12GiB", "-c", str(largest + 1024))["fits"]


def test_without_vram_it_plans_for_what_is_free_or_else_for_ram(ask, monkeypatch):
    gpus = rig(b.TINY, "", (12,), layers=0, others={"game": 8}).gpus
    monkeypatch.setattr(fit, "survey_once", lambda: GpuSurvey(gpus))
    assert 3 * GIB < ask(b.TINY)["vram_room_bytes"] < 4 * GIB
    monkeypatch.setattr(fit, "survey_once", GpuSurvey)
    assert (ask(b.TINY)["gpu_layers"], ask(b.TINY)["fits"]) == (0, True)
    assert ask(replace(b.LLAMA_70B, feed_forward=1 << 26))["command"] is None


def test_a_models_own_words_stay_text(tmp_path, capsys):
    blueprint = replace(b.TINY, name="x\x1b[2J", architecture="novel")
    path = write_model(tmp_path / "a; b.gguf", blueprint)
    assert main(["fit", str(path), "--vram", "8GiB"]) == 0
    output = capsys.readouterr().out
    assert "\x1b" not in output
    assert "estimate: novel" in output
    assert shlex.split(output.splitlines()[-1])[2] == str(path)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--vram lots", "not a size"),
        ("-c many", "not a whole number"),
        ("-np 0", "not a number of slots"),
        ("-ctk q3", "not one of"),
        ("-fa off -ctv q8_0", "needs flash attention"),
    ],
)
def test_a_bad_flag_gets_one_line(models, capsys, words, cause):
    assert main(["fit", str(models.tiny), *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_file_that_is_no_model_gets_one_line(capsys):
    assert main(["fit", __file__]) == 2
    assert capsys.readouterr().err == f"spilltop: {__file__} is not a GGUF file\n"
