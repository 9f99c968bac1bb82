"""Which kind of server a command line is, and the settings that are taken from it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spilltop.probes.servers import KINDS
from spilltop.probes.servers.base import Candidate

NO_PID = 2**22 + 1
BLOB = f"/usr/share/ollama/.ollama/models/blobs/sha256-{'a' * 64}"
LLAMA_CPP_PYTHON = "python3 -m llama_cpp.server"


def identified(line, environment=None, *more):
    candidate = Candidate(NO_PID, [*line.split(), *more], environment)
    return next((kind for kind in KINDS if kind.recognises(candidate)), None), candidate


def flags(line, environment=None):
    kind, candidate = identified(line, environment)
    return kind.flags(candidate)


@pytest.mark.parametrize(
    ("line", "name", "is_manager"),
    [
        ("/usr/local/bin/ollama serve", "ollama", True),
        (f"/usr/local/bin/ollama runner --ollama-engine --model {BLOB} --port 4", "ollama", False),
        ("/usr/local/bin/ollama runner --ollama-engine --port 4", "ollama", True),
        ("llama-swap -config models.yaml", "llama.cpp", True),
        (f"{LLAMA_CPP_PYTHON} --model m.gguf", "llama-cpp-python", False),
        ("python -u /bin/uvicorn --factory llama_cpp.server.app:create_app", "llama-cpp-python", 0),
        ("/venv/bin/python3.12 /venv/bin/vllm serve Qwen/Qwen3-8B", "vllm", False),
        ("python -W ignore -m vllm.entrypoints.openai.api_server --model x", "vllm", False),
        ("python -m vllm.entrypoints.launchers.api_server.entry", "vllm", False),
    ],
)
def test_a_server_is_recognised(line, name, is_manager):
    kind, candidate = identified(line)
    assert (kind.name, kind.is_manager(candidate)) == (name, is_manager)


@pytest.mark.parametrize(
    "line",
    [
        "ollama",
        "ollama run qwen3",
        "python /venv/bin/vllm bench serve",
        "python -m pip install llama_cpp.server",
        "python -c vllm serve",
        "VLLM::EngineCore",
    ],
)
def test_a_client_or_a_worker_is_not(line):
    assert identified(line)[0] is None


def test_a_go_runner_takes_its_settings_from_the_daemons_variables():
    variables = {"OLLAMA_NUM_PARALLEL": "4", "OLLAMA_KV_CACHE_TYPE": "q8_0"}
    line = f"ollama runner --model {BLOB}"
    assert flags(line, variables) == {"--parallel": "4", "--model": BLOB}
    with_flash = flags(line, variables | {"OLLAMA_FLASH_ATTENTION": "1"})
    assert (with_flash["--cache-type-k"], with_flash["--cache-type-v"]) == ("q8_0", "q8_0")


def test_an_older_runners_own_flags_win():
    line = f"ollama runner --model {BLOB} --flash-attn --kv-cache-type q4_0 --parallel 2"
    found = flags(line, {"OLLAMA_NUM_PARALLEL": "4"})
    assert [found[f] for f in ("--flash-attn", "--cache-type-v", "--parallel")] == [
        "on",
        "q4_0",
        "2",
    ]


def test_llama_cpp_pythons_settings_go_under_llama_servers_names():
    given = "--n_gpu_layers -1 --tensor_split 3 1 --type_k=8 --flash_attn True --offload_kqv false"
    assert flags(f"{LLAMA_CPP_PYTHON} {given}", {"MODEL": "m.gguf", "N_CTX": "8192"}) == {
        "--model": "m.gguf",
        "--ctx-size": "8192",
        "--batch-size": "512",
        "--n-gpu-layers": "all",
        "--tensor-split": "3,1",
        "--cache-type-k": "q8_0",
        "--flash-attn": "on",
        "--no-kv-offload": "",
    }


def test_llama_cpp_python_offloads_nothing_unless_told_or_configured_by_a_file():
    assert flags(f"{LLAMA_CPP_PYTHON} --model m.gguf")["--n-gpu-layers"] == "0"
    assert flags(f"{LLAMA_CPP_PYTHON} --model m.gguf --config_file c.json") == {}


def test_vllm_keeps_its_settings_and_drops_its_keys():
    given = (
        "Qwen/Qwen3-8B -tp 2 --api-key one two --max_model_len=8192 --enforce-eager --hf-token x"
    )
    assert flags(f"python /venv/bin/vllm serve {given}") == {
        "--hf-repo": "Qwen/Qwen3-8B",
        "--tensor-parallel-size": "2",
        "--max-model-len": "8192",
        "--enforce-eager": "",
    }


def test_llama_swap_names_its_port():
    assert flags("llama-swap -listen localhost:9292") == {"--port": "9292"}


@settings(derandomize=True, database=None, max_examples=150, deadline=None)
@given(
    st.sampled_from(["ollama runner", "llama-swap", LLAMA_CPP_PYTHON, "python vllm serve"]),
    st.lists(st.sampled_from(["--model", "--port", "--n_ctx=", "-listen", "--"]) | st.text()),
)
def test_no_command_line_breaks_the_parsing_or_lets_a_key_through(line, words):
    kind, candidate = identified(line, {}, *words, "--host", "::", "--api-key", "open-sesame")
    assert "open-sesame" not in str(kind.flags(candidate))
