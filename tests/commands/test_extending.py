"""As docs/architecture.md promises, a rule or a kind of server takes one new file and one line."""

import json
import os
import shutil
import subprocess

import pytest

from tests.support.programs import ROOT, SPILLTOP

NEW_KIND = """
from spilltop.probes.servers.base import ServerKind

KIND = ServerKind(
    "sleeper",
    recognises=lambda candidate: candidate.program == "sleep",
    flags=lambda candidate: {"--alias": "dreams"},
)
"""
NEW_RULE = """
from spilltop.diagnosis.rules.base import CLEAR
from spilltop.diagnosis.rules.base import Firing
from spilltop.diagnosis.rules.base import Fix
from spilltop.diagnosis.rules.base import Rule

def judge(case):
    if case.server.launch.flags.get("--alias") != "dreams":
        return CLEAR
    return Firing("warning", "It only dreams", (), (Fix("wakes it", {"--threads": 2}), Fix("wait")))

RULE = Rule("dreaming", "DREAMING", judge, immediate=True)
"""


@pytest.fixture
def extended(tmp_path):
    """Runs a copy of spilltop that has both."""
    package = tmp_path / "spilltop"
    shutil.copytree(ROOT / "spilltop", package, ignore=shutil.ignore_patterns("__pycache__"))
    add(package / "probes/servers/sleeper.py", NEW_KIND)
    add(package / "diagnosis/rules/dreaming.py", NEW_RULE)

    def run(*arguments):
        command, env = [*SPILLTOP, *map(str, arguments)], os.environ | {"PYTHONPATH": "."}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


def add(module, source):
    module.write_text(source)
    listing = module.with_name("__init__.py")
    opening = "_MODULES = (\n"
    listing.write_text(listing.read_text().replace(opening, f'{opening}    "{module.stem}",\n'))


def test_a_new_kind_is_found_and_a_new_rule_judges_it_live_and_in_a_replay(extended, spawn):
    watching = ("check", "--for", 1, "--pid", spawn("sleep", 60)[0].pid)
    checked = extended(*watching, "--json", "--record", "run.jsonl.gz")
    assert checked.returncode == 1, checked.stderr
    frame = json.loads(checked.stdout)
    assert frame["servers"][0]["kind"] == "sleeper"
    assert (frame["verdict"]["label"], frame["verdict"]["fix"]) == ("DREAMING", "wait")

    report = extended("replay", "run.jsonl.gz", "--markdown").stdout
    assert "Server: sleeper" in report
    assert "It only dreams" in report
    assert extended(*watching, "--ignore", "dreaming").returncode == 0
