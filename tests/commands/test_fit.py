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
from tests.support.rigs import RTX_3090, rig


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
        ("--vrma 24", "unknown argument '--vrma'"),
        ("--spec-type draft-mtp", "no MTP blocks"),
        ("-m other.gguf", "give one model"),
        ("--mmproj nowhere.gguf", "cannot read nowhere.gguf"),
        ("--mmproj /", "/ is not a file"),
        ("-md ~no-such-user/draft.gguf", "cannot read ~no-such-user/draft.gguf"),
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


@pytest.mark.parametrize(
    "words",
    [
        "model.gguf --vram 24 -c 32k",
        "-c 32K --vram 24576 -m model.gguf",
        "--vram=24GB --ctx_size=32768 --model model.gguf",
        "--vram 24 -- llama-server -m model.gguf -c 32768",
        "--vram 24 'llama-server \\\n -m model.gguf \\\n -c 32768 > log 2>&1'",
        "'LLAMA_ARG_CTX_SIZE=32768 llama-server -m model.gguf' --vram 24",
        "model.gguf --vram 24 -c32768",
        "--vram 24 '-m model.gguf -c 32k'",
        "--vram 24 taskset -c 0-7 llama-server -m model.gguf -c 32768",
        "--vram 24 'time numactl -m 0 env LLAMA_ARG_CTX_SIZE=32768 llama-server -m model.gguf'",
    ],
)
def test_it_takes_what_people_type(ask, capsys, words):
    usual = ask(b.QWEN3_14B, "--vram", "24GiB", "-c", "32768")
    assert main(["fit", "--json", *shlex.split(words)]) == 0
    assert json.loads(capsys.readouterr().out) == usual


@pytest.mark.parametrize(
    ("short", "whole"),
    [("-ng 9", "-ngl 9"), ("-nc 3", "-ncmoe 3"), ("-u 64 -b64", "-ub 64 -b 64"), ("-nk", "-nkvo")],
)
def test_a_flag_may_be_cut_short(ask, short, whole):
    answer = ask(b.MOE, "--vram", "8", *short.split())
    assert answer == ask(b.MOE, "--vram", "8", *whole.split()) != ask(b.MOE, "--vram", "8")


def test_shares_that_are_all_zero_split_as_no_shares_do(ask):
    assert ask(b.QWEN3_14B, "--vram", "8,8", "-ts", "0,0", "-c", "4k")["fits"]
    assert all(gpu["weight_bytes"] for gpu in ask(b.TINY, "--vram", "8,8", "-ts", "0,0")["gpus"])


@pytest.mark.parametrize("program", ["./server", "llama-cli", "docker run llama.cpp:server"])
def test_the_command_of_another_program_is_refused_without_its_key(capsys, program):
    assert main(["fit", f"{program} -m model.gguf --api-key hush"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "llama-server" in line
    assert "hush" not in line


def test_a_prompt_that_looks_like_a_command_is_only_a_value(capsys, models):
    words = ["--vram", "8", "-m", str(models.tiny), "-p", "run python -m hush, won't you"]
    assert main(["fit", *words]) == 0
    assert "hush" not in capsys.readouterr().out


def test_threads_are_no_tensor_split(ask):
    answer = ask(b.TINY, "--vram", "8,8", "-t", "8")
    assert answer["ignored_flags"] == ["-t"]
    assert all(gpu["weight_bytes"] for gpu in answer["gpus"])


@pytest.mark.parametrize("program", ["./build/bin/llama-server", "llama serve"])
def test_a_pasted_command_keeps_its_program_and_shows_no_key(models, capsys, program):
    flags = "--api-key -hush -n -1 --lora-scaled a.gguf 0.5 --cache-prompt -c 4096 --hf-token=hush"
    assert main(["fit", "--vram", "8", f"{program} -m {models.tiny} {flags}"]) == 0
    output = capsys.readouterr().out
    assert (
        "left out of the command: --api-key -n --lora-scaled --cache-prompt --hf-token\n" in output
    )
    assert output.endswith(f"\n{program} -m {models.tiny} -c 4096 -ngl 99\n")
    assert "hush" not in output


@pytest.mark.parametrize(
    ("installed", "program"), [("llama", "llama serve"), ("llama llama-server", "llama-server")]
)
def test_the_command_is_for_the_program_at_hand(ask, monkeypatch, tmp_path, installed, program):
    for name in installed.split():
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert ask(b.TINY, "--vram", "8")["command"].startswith(f"{program} -m ")


def test_drafting_and_a_projector_are_counted(ask, models):
    mtp = ask(b.QWEN35_9B, *["--vram", "24", "-c", "64k", "--spec-type", "draft-mtp"])
    assert mtp["kv_bytes"] / MIB == pytest.approx(3108, abs=1)  # as llama-server reserves
    alone = ask(b.QWEN3_0_6B, "--vram", "24")
    drafted = ask(b.QWEN3_0_6B, "--vram", "24", "-md", "same.gguf", "--mmproj", str(models.dense))
    assert drafted["kv_bytes"] == 2 * alone["kv_bytes"]
    assert "--spec-type draft-simple" in drafted["command"]
    assert alone["vram_room_bytes"] - drafted["vram_room_bytes"] >= models.dense.stat().st_size


@pytest.mark.parametrize("blueprint", [b.QWEN3_32B, b.GPT_OSS_120B, b.GEMMA3_27B, b.QWEN35_9B])
@pytest.mark.parametrize("vram", ["6", "24", "16,8", "12,12,12"])
@pytest.mark.parametrize("line", ["", "-c 5000 -np 3", "-c 300k -ngl 20", "-c 32k -ub 2048"])
def test_the_verdict_and_the_command_agree_with_the_table(ask, blueprint, vram, line):
    answer = ask(blueprint, "--vram", vram, *line.split())
    rooms = [int(gib) * GIB - 832 * MIB for gib in vram.split(",")]
    assert answer["vram_room_bytes"] == sum(rooms)
    within = [sum(gpu.values()) <= room for gpu, room in zip(answer["gpus"], rooms, strict=True)]
    assert answer["fits"] == all(within)
    assert answer["fits"] == ((answer["largest_context_tokens"] or 0) >= answer["context_tokens"])
    assert ask(blueprint, "--vram", vram, *shlex.split(answer["command"])[3:])["fits"]


def test_a_speed_is_expected_only_of_a_card_that_is_here(ask, monkeypatch):
    gpus = rig(b.TINY, "", layers=0).with_cards(**RTX_3090).gpus
    monkeypatch.setattr(fit, "survey_once", lambda: GpuSurvey(gpus))
    at_first, deep = ask(b.LLAMA_8B, "-c", "32k")["speeds"]
    # Published llama-bench runs of this model on an RTX 3090 give 110 to 140 tok/s.
    assert at_first["expected_low_tokens_per_s"] < 140
    assert at_first["expected_high_tokens_per_s"] > 110
    assert deep["expected_tokens_per_s"] < 0.8 * at_first["expected_tokens_per_s"]
    assert ask(b.LLAMA_8B, "--vram", "24")["speeds"]
    assert ask(b.LLAMA_8B, "--vram", "12")["speeds"] is None
