"""llama-server's command line and LLAMA_ARG_* variables, as one table of settings.

Only listed flags keep their text. So a key or a prompt cannot get in, whatever its flag is called.
"""

import re
from collections.abc import Mapping, Sequence

MAX_VALUE_CHARACTERS = 4096

# The long name, then its other spellings, then the variable's ending in capitals.
_WITH_VALUE = """
--model -m MODEL; --hf-repo -hf -hfr HF_REPO; --hf-file -hff HF_FILE; --alias -a ALIAS;
--mmproj -mm MMPROJ; --model-draft -md --spec-draft-model MODEL_DRAFT SPEC_DRAFT_MODEL;
--host HOST; --port PORT; --api-prefix API_PREFIX; --ssl-cert-file SSL_CERT_FILE;
--log-file LOG_FILE; --verbosity -lv --log-verbosity; --sleep-idle-seconds;
--ctx-size -c CTX_SIZE; --parallel -np N_PARALLEL; --batch-size -b BATCH; --ubatch-size -ub UBATCH;
--threads -t THREADS; --threads-batch -tb; --numa NUMA; --poll; --cpu-range -Cr; --cpu-mask -C;
--n-gpu-layers -ngl --gpu-layers N_GPU_LAYERS; --n-cpu-moe -ncmoe N_CPU_MOE;
--override-tensor -ot OVERRIDE_TENSOR; --split-mode -sm SPLIT_MODE; --main-gpu -mg MAIN_GPU;
--tensor-split -ts TENSOR_SPLIT; --device -dev DEVICE; --rpc RPC;
--device-draft -devd --spec-draft-device;
--flash-attn -fa FLASH_ATTN; --cache-type-k -ctk CACHE_TYPE_K; --cache-type-v -ctv CACHE_TYPE_V;
--fit -fit FIT; --fit-target -fitt FIT_TARGET; --fit-ctx -fitc FIT_CTX;
--load-mode -lm LOAD_MODE; --lazy-mode -lzm LAZY_MODE; --cache-ram -cram CACHE_RAM;
--cache-reuse CACHE_REUSE; --spec-type SPEC_TYPE; --top-k TOP_K; --models-max MODELS_MAX
"""
_SWITCHES = """
--metrics ENDPOINT_METRICS; --slots ENDPOINT_SLOTS; --no-slots NO_ENDPOINT_SLOTS;
--mmap MMAP; --no-mmap NO_MMAP; --mlock MLOCK; --cpu-moe -cmoe CPU_MOE; --swa-full SWA_FULL;
--kv-offload -kvo KV_OFFLOAD; --no-kv-offload -nkvo NO_KV_OFFLOAD;
--kv-unified -kvu KV_UNIFIED; --no-kv-unified -no-kvu; --op-offload; --no-op-offload;
--cache-prompt CACHE_PROMPT; --no-cache-prompt; --repack REPACK; --no-repack -nr NO_REPACK;
--no-warmup; --embeddings --embedding EMBEDDINGS; --backend-sampling -bs; --jinja;
--mmproj-offload MMPROJ_OFFLOAD; --no-mmproj-offload NO_MMPROJ_OFFLOAD
"""
_TRUTH = dict.fromkeys(("on", "1", "true", "enabled"), "on") | dict.fromkeys(
    ("off", "0", "false", "disabled"), "off"
)
_NUMBER = re.compile(r"-?[0-9]{1,6}(\.[0-9]{1,6})?")
_OTHER_FLAG = re.compile(r"--?[a-z][a-z0-9-]{0,40}")
_SECRET_FLAG = re.compile(r"key|token|secret|pass|prompt|^-(p|r|sys|hft)$")


def _spellings(table: str) -> dict[str, str]:
    rows = (row.split() for row in table.split(";"))
    return {f"LLAMA_ARG_{word}" if word[0] != "-" else word: row[0] for row in rows for word in row}


_VALUE_NAMES, _SWITCH_NAMES = _spellings(_WITH_VALUE), _spellings(_SWITCHES)


def parse_flags(arguments: Sequence[str], environment: Mapping[str, str] | None) -> dict[str, str]:
    """The command line wins over the environment, and a later flag over an earlier one."""
    flags: dict[str, str] = {}
    for variable, value in (environment or {}).items():
        if variable.startswith("LLAMA_ARG_") and variable in _VALUE_NAMES:
            _set_value(flags, _VALUE_NAMES[variable], value)
        elif variable.startswith("LLAMA_ARG_") and variable in _SWITCH_NAMES:
            name = _SWITCH_NAMES[variable]
            _set_switch(flags, _opposite(name) if _TRUTH.get(value) == "off" else name)
    words = list(reversed(arguments))
    while words:
        word, equals, attached = words.pop().partition("=")
        word = word.replace("_", "-") if word.startswith("--") else word
        if not word.startswith("-"):
            continue
        if equals:
            words.append(attached)
        following = words[-1] if words else ""
        if word in _SWITCH_NAMES:
            _set_switch(flags, _SWITCH_NAMES[word])
        elif _VALUE_NAMES.get(word) == "--flash-attn" and following not in (*_TRUTH, "auto"):
            flags["--flash-attn"] = "on"  # older builds take no value
        elif word in _VALUE_NAMES and words:
            _set_value(flags, _VALUE_NAMES[word], words.pop())
        elif _SECRET_FLAG.search(word):
            # It may be a switch, such as --verbose-prompt, and then the next word is a flag.
            if words and (equals or word.endswith("key")):
                words.pop()
        elif _OTHER_FLAG.fullmatch(word) and _NUMBER.fullmatch(following):
            flags[word] = words.pop()  # a fork's own setting, such as `-amb 512`
    return flags


def _set_value(flags: dict[str, str], name: str, value: str) -> None:
    if name in ("--flash-attn", "--fit"):
        value = _TRUTH.get(value, value)
    elif name == "--override-tensor" and name in flags:
        value = f"{flags[name]},{value}"
    flags[name] = value[:MAX_VALUE_CHARACTERS]


def _set_switch(flags: dict[str, str], name: str) -> None:
    flags.pop(_opposite(name), None)
    flags[name] = ""


def _opposite(name: str) -> str:
    return f"--{name[5:]}" if name.startswith("--no-") else f"--no-{name[2:]}"
