import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spilltop.probes.servers.llama_flags import MAX_VALUE_CHARACTERS, parse_flags

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("serve -m a.gguf -ngl -1", {"--model": "a.gguf", "--n-gpu-layers": "-1"}),
        ("--ctx_size 1 -c 2 --port=3", {"--ctx-size": "2", "--port": "3"}),
        ("-fa -c 1", {"--flash-attn": "on", "--ctx-size": "1"}),
        ("-fa 0", {"--flash-attn": "off"}),
        ("-fa auto", {"--flash-attn": "auto"}),
        ("-ot a=CPU -ot b=CPU", {"--override-tensor": "a=CPU,b=CPU"}),
        ("--no-mmap --mmap -nkvo", {"--mmap": "", "--no-kv-offload": ""}),
        ("-amb 512 -fmoe --grammar root", {"-amb": "512"}),
        ("--api-key 1234 -hft 5678 -sys 42 -c 1", {"--ctx-size": "1"}),
        ("--no-prefill-assistant --check-tensors --verbose-prompt -c 1", {"--ctx-size": "1"}),
        ("--verbose-prompt --port=3", {"--port": "3"}),
        ("--verbose-prompt --ctx_size 1", {"--ctx-size": "1"}),
        ("-m", {}),
    ],
)
def test_every_spelling_comes_out_under_the_long_name(line, flags):
    assert parse_flags(line.split(), None) == flags


def test_the_environment_supplies_what_the_command_line_does_not():
    environment = {
        "LLAMA_ARG_CTX_SIZE": "1",
        "LLAMA_ARG_THREADS": "2",
        "LLAMA_ARG_ENDPOINT_METRICS": "1",
        "LLAMA_ARG_MMAP": "false",
        "LLAMA_API_KEY": "secret",
        "-m": "no flag",
    }
    flags = {"--ctx-size": "9", "--threads": "2", "--metrics": "", "--no-mmap": ""}
    assert parse_flags(["-c", "9"], environment) == flags


def test_no_value_outgrows_the_limit():
    flags = parse_flags(["-ot", "x" * 3000] * 3, None)
    assert len(flags["--override-tensor"]) == MAX_VALUE_CHARACTERS


SETTINGS = st.lists(
    st.sampled_from(["-c 1", "-fa", "-fa on", "--mlock", "-amb 512", "-fmoe", "--verbose-prompt"])
).map(lambda settings: " ".join(settings).split())


@seeded
@given(
    SETTINGS,
    st.sampled_from(["--api-key", "--api_key", "--hf-token", "-hft", "-p", "--system-prompt"]),
    st.sampled_from(["31337", "sk-31337", "-k31337", "--31337", "a=31337"]),
    st.booleans(),
    SETTINGS,
)
def test_a_key_or_a_prompt_changes_nothing_wherever_it_stands(before, flag, secret, joined, after):
    words = [f"{flag}={secret}"] if joined else [flag, secret]
    assert parse_flags([*before, *words, *after], None) == parse_flags([*before, *after], None)


@seeded
@given(st.lists(st.sampled_from(["-", "=", "-m", "-fa", "-ot", "-x=-y=1", "7"]) | st.text()))
def test_any_words_give_only_flags(words):
    assert all(name.startswith("-") for name in parse_flags(words, None))
