"""The options of llama-cpp-python's server."""

from spilltop.diagnosis.advice.dialects.neutral import Dialect, Spelling
from spilltop.diagnosis.advice.fix import Fix
from spilltop.diagnosis.advice.llama_flags import Flags

_NAMES = {
    "--batch-size": "--n_batch",
    "--cache-type-k": "--type_k",
    "--cache-type-v": "--type_v",
    "--ctx-size": "--n_ctx",
    "--flash-attn": "--flash_attn",
    "--kv-offload": "--offload_kqv",
    "--load-mode": "--use_mlock",
    "--main-gpu": "--main_gpu",
    "--n-gpu-layers": "--n_gpu_layers",
    "--no-kv-offload": "--offload_kqv",
    "--split-mode": "--split_mode",
    "--tensor-split": "--tensor_split",
    "--threads": "--n_threads",
    "--threads-batch": "--n_threads_batch",
    "--ubatch-size": "--n_ubatch",
}
_VALUES = (
    {"": "true", "on": "true", "off": "false", "all": "-1", "mmap+mlock": "true"}
    | {"none": "0", "layer": "1", "row": "2"}
    | {"f32": "0", "f16": "1", "q4_0": "2", "q4_1": "3", "q5_0": "6", "q5_1": "7", "q8_0": "8"}
)
_REINSTALL = "pip install --force-reinstall --no-cache-dir llama-cpp-python"


class LlamaCppPython(Dialect):
    names = _NAMES

    def spell(self, flags: Flags) -> Spelling:
        values = {name: _VALUES.get(value, value) for name, value in flags.items()}
        if "--no-kv-offload" in flags:
            values["--no-kv-offload"] = "false"
        if "--ubatch-size" in flags:  # its batch is 512 unless told, and caps the micro-batch
            values.setdefault("--batch-size", flags["--ubatch-size"])
        lists = ((_NAMES[name], *value.split(",")) for name, value in values.items())
        return Spelling(options=tuple(word for words in lists for word in words))

    def rebuild(self, cmake_option: str) -> Fix:
        return Fix(f"add {cmake_option} to CMAKE_ARGS, then", command=_REINSTALL)

    def gpu_build(self, cmake_option: str) -> Fix:
        return Fix(command=f"CMAKE_ARGS={cmake_option} {_REINSTALL}")


DIALECT = LlamaCppPython
