"""llama.cpp's one program, `llama`. A script stands in for it, and runs the real parts."""

import pytest

from spilltop.tuning.bench import Bench, server_program
from tests.support.programs import llama


@pytest.fixture
def only_llama(tmp_path, monkeypatch):
    program = tmp_path / "llama"
    program.write_text(f"""#!/bin/sh
command=$1; shift
case $command in
    bench) exec {llama("llama-bench")} "$@" ;;
    serve) exec {llama()} "$@" ;;
esac
exit 1
""")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    return program


def test_it_is_found_and_named_in_the_command_to_run(only_llama):
    bench = Bench(None)
    assert bench.devices() is not None
    command = bench.server_command("m.gguf", {"--flash-attn": "on"})
    assert command == ["llama", "serve", "-m", "m.gguf", "-fa", "on"]
    assert server_program() == ["llama", "serve"]


def test_one_that_is_not_on_the_path_is_named_in_full(only_llama, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    assert Bench(str(only_llama.parent)).server_command("m", {})[:2] == [str(only_llama), "serve"]
    assert server_program() == ["llama-server"]
