"""Puts a fix into the settings of the server that the user really runs."""

import shlex
from collections.abc import Callable, Sequence

from spilltop.diagnosis.rules.base import Fix
from spilltop.probes.readings.sample import Kind, Launch

Flags = dict[str, str]

SHORT_NAMES = {
    "--batch-size": "-b",
    "--cache-type-k": "-ctk",
    "--cache-type-v": "-ctv",
    "--ctx-size": "-c",
    "--flash-attn": "-fa",
    "--main-gpu": "-mg",
    "--n-gpu-layers": "-ngl",
    "--parallel": "-np",
    "--split-mode": "-sm",
    "--tensor-split": "-ts",
    "--threads": "-t",
    "--threads-batch": "-tb",
    "--ubatch-size": "-ub",
}

_OLLAMA_NAMES = {
    "--cache-type-k": "OLLAMA_KV_CACHE_TYPE",
    "--cache-type-v": "OLLAMA_KV_CACHE_TYPE",
    "--ctx-size": "OLLAMA_CONTEXT_LENGTH",
    "--flash-attn": "OLLAMA_FLASH_ATTENTION",
    "--parallel": "OLLAMA_NUM_PARALLEL",
    "--batch-size": "num_batch",
    "--n-gpu-layers": "num_gpu",
    "--threads": "num_thread",
    "--threads-batch": "num_thread",
    "--ubatch-size": "num_batch",
}

_LLAMA_CPP_PYTHON_NAMES = {
    "--batch-size": "--n_batch",
    "--ctx-size": "--n_ctx",
    "--flash-attn": "--flash_attn",
    "--main-gpu": "--main_gpu",
    "--n-gpu-layers": "--n_gpu_layers",
    "--threads": "--n_threads",
    "--threads-batch": "--n_threads_batch",
    "--ubatch-size": "--n_ubatch",
}


def arguments(flags: Flags) -> tuple[str, ...]:
    """As they go on llama-server's command line."""
    return tuple(
        word
        for name, value in flags.items()
        for word in (SHORT_NAMES.get(name, name), value)
        if word
    )


def advise(fixes: Sequence[Fix], launch: Launch, slots: int) -> tuple[str, tuple[str, ...]]:
    """The advice in words, and the llama-server arguments that carry out its first choice."""
    choices = []
    for fix in fixes:
        flags = {name: str(value) for name, value in fix.flags.items()}
        settings = _DIALECTS[launch.kind](flags, slots) if flags else ""
        if settings is not None:
            choices.append((f"{settings} {fix.text}".strip(), flags))
    if not choices:
        return "no setting of this server changes it", ()
    advice = "; or ".join(text for text, _ in choices[:2])
    if launch.kind == "ollama":
        advice += _where_in_ollama(advice, launch)
    return advice, arguments(choices[0][1]) if launch.kind == "llama.cpp" else ()


def _llama_cpp(flags: Flags, slots: int) -> str:
    return shlex.join(arguments(flags))


def _ollama(flags: Flags, slots: int) -> str | None:
    if not flags.keys() <= _OLLAMA_NAMES.keys():
        return None
    values = dict(flags)
    if "--ctx-size" in flags:  # Ollama multiplies its context by the slots
        values["--ctx-size"] = str(int(flags["--ctx-size"]) // int(flags.get("--parallel", slots)))
    if "--flash-attn" in flags:
        values["--flash-attn"] = "0" if flags["--flash-attn"] == "off" else "1"
    settings = {_OLLAMA_NAMES[name]: value for name, value in values.items()}
    return " ".join(f"{name}={value}" for name, value in settings.items())


def _llama_cpp_python(flags: Flags, slots: int) -> str | None:
    if not flags.keys() <= _LLAMA_CPP_PYTHON_NAMES.keys():
        return None
    words = {"on": "true", "off": "false"}
    return " ".join(
        f"{_LLAMA_CPP_PYTHON_NAMES[name]} {words.get(value, value)}"
        for name, value in flags.items()
    )


def _vllm(flags: Flags, slots: int) -> None:
    """None of llama.cpp's settings carries over."""


_DIALECTS: dict[Kind, Callable[[Flags, int], str | None]] = {
    "llama.cpp": _llama_cpp,
    "ollama": _ollama,
    "llama-cpp-python": _llama_cpp_python,
    "vllm": _vllm,
    "process": _llama_cpp,  # the likeliest source of a dmon log, and the best-known names
}


def _where_in_ollama(advice: str, launch: Launch) -> str:
    places = []
    if "OLLAMA_" in advice:
        if launch.supervisor == "container":
            places.append("pass variables with `docker run -e`, or under Compose's `environment:`")
        elif launch.supervisor == "systemd":
            unit = shlex.quote(launch.unit or "ollama")
            places.append(
                f"add variables as Environment= under [Service] in `sudo systemctl edit {unit}`, "
                "then restart it"
            )
        else:
            places.append("export variables before `ollama serve`")
    if "num_" in advice:
        places.append("num_* goes in the request's options, or a Modelfile's PARAMETER")
    return f" ({'; '.join(places)})" if places else ""
