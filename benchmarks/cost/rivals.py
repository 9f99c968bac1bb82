"""The other monitors, from PyPI, in an environment of their own."""

import subprocess
import venv

from tests.support.programs import TOOLS

VERSIONS = {"nvitop": "1.7.2", "llamastat": "0.3.0", "glances": "4.5.8"}

_FOLDER = TOOLS / "monitors"
# These would call on daemons, the gateway, a cloud's metadata service and the internet.
_GLANCES_OUTREACH = "amps,cloud,containers,hddtemp,ip,ports,sensors,vms"


def install() -> None:
    if not (_FOLDER / "bin/pip").exists():
        venv.create(_FOLDER, with_pip=True)
    pins = [f"{name}=={version}" for name, version in VERSIONS.items()]
    pip = [_FOLDER / "bin/pip", "--disable-pip-version-check", "--quiet"]
    subprocess.run([*pip, "install", *pins], check=True)


def commands(server_url: str) -> dict[str, list[object]]:
    options = {
        "nvitop": "--monitor --interval 1 --readonly",
        "llamastat": f"--interval 1 --url {server_url}",
        "glances": f"--time 1 --disable-check-update --disable-plugin {_GLANCES_OUTREACH}",
    }
    return {name: [_FOLDER / "bin" / name, *line.split()] for name, line in options.items()}
