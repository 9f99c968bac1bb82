"""Puts a fix into the settings of the server that the user really runs."""

import re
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
    "--top-k": "top_k",
    "--ubatch-size": "num_batch",
}

_LLAMA_CPP_PYTHON_NAMES = {
    "--batch-size": "--n_batch",
    "--cache-type-k": "--type_k",
    "--cache-type-v": "--type_v",
    "--ctx-size": "--n_ctx",
    "--flash-attn": "--flash_attn",
    "--kv-offload": "--offload_kqv",
    "--main-gpu": "--main_gpu",
    "--n-gpu-layers": "--n_gpu_layers",
    "--split-mode": "--split_mode",
    "--tensor-split": "--tensor_split",
    "--threads": "--n_threads",
    "--threads-batch": "--n_threads_batch",
    "--ubatch-size": "--n_ubatch",
}
_LLAMA_CPP_PYTHON_VALUES = (
    {"": "true", "on": "true", "off": "false", "all": "-1"}
    | {"none": "0", "layer": "1", "row": "2"}
    | {"f32": "0", "f16": "1", "q4_0": "2", "q4_1": "3", "q5_0": "6", "q5_1": "7", "q8_0": "8"}
)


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
        settings = _DIALECTS.get(launch.kind, _unrelated)(flags, slots) if flags else ""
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
    if any(flags.get(name, "f16") != "f16" for name in ("--cache-type-k", "--cache-type-v")):
        values["--flash-attn"] = "1"  # without it, Ollama ignores the cache type
    if "--ubatch-size" in flags:  # it has one batch size, which acts as this one
        values.pop("--batch-size", None)
    settings = {_OLLAMA_NAMES[name]: value for name, value in values.items()}
    return " ".join(f"{name}={value}" for name, value in settings.items())


def _llama_cpp_python(flags: Flags, slots: int) -> str | None:
    if not flags.keys() <= _LLAMA_CPP_PYTHON_NAMES.keys():
        return None
    values = dict(flags)
    if "--ubatch-size" in flags:  # its batch is 512 unless told, and caps the micro-batch
        values.setdefault("--batch-size", flags["--ubatch-size"])
    return " ".join(
        f"{_LLAMA_CPP_PYTHON_NAMES[name]} {_LLAMA_CPP_PYTHON_VALUES.get(value, value)}"
        for name, value in values.items()
    ).replace(",", " ")


def _unrelated(flags: Flags, slots: int) -> None:
    """None of llama.cpp's settings carries over to vLLM, or to any other kind not listed below."""


_DIALECTS: dict[Kind, Callable[[Flags, int], str | None]] = {
    "llama.cpp": _llama_cpp,
    "ollama": _ollama,
    "llama-cpp-python": _llama_cpp_python,
    "process": _llama_cpp,  # the likeliest source of a dmon log, and the best-known names
}


def _where_in_ollama(advice: str, launch: Launch) -> str:
    places = []
    if "OLLAMA_" in advice:
        if launch.supervisor == "container":
            places.append(
                "recreate the container with `docker run -e`, or Compose's `environment:`"
            )
        elif launch.supervisor == "systemd":
            unit = shlex.quote(launch.unit or "ollama")
            places.append(
                f"add variables as Environment= under [Service] in `sudo systemctl edit {unit}`, "
                "then restart it"
            )
        else:
            places.append("export variables before `ollama serve`")
    if "OLLAMA_CONTEXT_LENGTH" in advice:
        places.append("a client's or a Modelfile's num_ctx overrides it")
    if options := dict.fromkeys(re.findall(r"\b(num_[a-z]+|top_k)=", advice)):
        names = " and ".join(options)
        places.append(f"set {names} in the request's options, or as a Modelfile's PARAMETER")
    return f" ({'; '.join(places)})" if places else ""
