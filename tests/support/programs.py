"""Finds the real programs that the tests drive."""

import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = Path(os.environ.get("SPILLTOP_TOOLS", ROOT / ".tools"))
SPILLTOP = [sys.executable, "-m", "spilltop"]
DEFAULT_BUILD = "current"
VULKAN_BUILD = 9222
"""Only conda-forge's builds can use `software_gpu`. The default build has `rpc_device`."""


def missing(what):
    """Skip for want of a program. In CI, which installs them all, fail instead."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"{what} is missing", pytrace=False)
    pytest.skip(f"{what} is missing")


def program(name, *folders):
    path = os.pathsep.join(
        [*map(str, folders), str(Path(sys.executable).parent), *os.get_exec_path()]
    )
    return shutil.which(name, path=path) or missing(name)


def llama(name="llama-server", build=DEFAULT_BUILD):
    """A llama.cpp program. LLAMA_SERVER names a binary that stands in for the default build."""
    given = os.environ.get("LLAMA_SERVER") if build == DEFAULT_BUILD else None
    if given:
        path = Path(given) if name == "llama-server" else Path(given).with_name(name)
    else:
        path = TOOLS / f"llama-{build}" / "bin" / name
    return str(path) if path.exists() else missing(f"{name} (llama.cpp {build})")


def software_gpu():
    """The environment in which llama.cpp sees Mesa's software Vulkan driver as its only GPU."""
    drivers = sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
    if not drivers:
        missing("Mesa's software Vulkan driver")
    return {
        "GGML_VK_VISIBLE_DEVICES": "0",
        "VK_ICD_FILENAMES": os.pathsep.join(map(str, drivers)),
        "MESA_SHADER_CACHE_DIR": str(TOOLS / "shaders"),  # each build takes 10 s to compile them
    }
