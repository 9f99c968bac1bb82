"""Each way in which the source reaches a user installs, and runs outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.programs import ROOT, program

PACKAGES = {
    "spilltop": "spilltop",
    "diagnosis": "spilltop/diagnosis",
    "probes": "spilltop/probes",
    "tui": "spilltop/tui",
}
UNLISTED = ("probes/new/deeper/module.py", "tui/new.tcss", "spilltop/data/new/table.json")


def run(*command, cwd):
    """With none of our variables, as PYTHONPATH could lead back to the checkout."""
    words = ["env", "-u", "PYTHONPATH", *map(str, command)]
    done = subprocess.run(words, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def git(*arguments, cwd):
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    return run(program("git"), *author, *arguments, cwd=cwd)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, with new files that the build has not been told of."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    folder = tmp_path_factory.mktemp("repository")
    names = git("ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    for name in UNLISTED:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    git("init", cwd=folder)
    git("add", ".", cwd=folder)
    git("commit", "--no-gpg-sign", "--no-verify", "--message", "All", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def shipped(repository):
    """The files that an installation must hold."""
    names = git("ls-files", *PACKAGES, cwd=repository).splitlines()
    parts = (name.partition("/") for name in names if not (repository / name).is_symlink())
    return {f"{PACKAGES[top]}/{rest}" for top, _, rest in parts}


@pytest.fixture(scope="module")
def sources(repository, tmp_path_factory):
    """What pip is given, for each way."""
    folder = tmp_path_factory.mktemp("sources")
    git("archive", "--prefix", "spilltop-main/", "-o", folder / "main.zip", "HEAD", cwd=repository)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=repository)
    return {
        "wheel": next(folder.glob("*.whl")),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+{repository.as_uri()}",
        "zip": folder / "main.zip",
    }


@pytest.fixture
def unpacked(sources, tmp_path):
    with zipfile.ZipFile(sources["zip"]) as archive:
        archive.extractall(tmp_path)
    assert (tmp_path / "spilltop-main/spilltop/probes").is_file()
    return tmp_path / "spilltop-main"


class Environment:
    """A new virtual environment. It borrows pip and the dependencies from ours, not an index."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))
        (self.site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def install(self, *source):
        offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
        pip = ("-m", "pip", "--isolated", "install", "--ignore-installed", "--no-compile")
        self.run("python", *pip, *offline, *source)

    def run(self, name, *arguments):
        return run(self.folder / "bin" / name, *arguments, cwd=self.folder)

    def files(self):
        found = filter(Path.is_file, (self.site / "spilltop").rglob("*"))
        return {str(path.relative_to(self.site)) for path in found}


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "venv")


@pytest.mark.parametrize("way", ["wheel", "sdist", "git", "zip"])
def test_it_installs_every_file_and_runs(environment, sources, shipped, way):
    environment.install(sources[way])
    assert environment.files() == shipped
    assert "thrashing" in environment.run("spilltop", "demo")


def test_an_unpacked_zip_installs_as_make_run_does_it(environment, unpacked):
    environment.install("--editable", unpacked)
    assert "thrashing" in environment.run("spilltop", "demo")
    code = "import spilltop.tui.app as app; print(app.__file__)"
    assert environment.run("python", "-c", code).strip() == str(unpacked / "tui/app.py")


def test_an_unpacked_zip_runs_in_place(environment, unpacked):
    python = environment.folder / "bin/python"
    assert "thrashing" in run(python, "-m", "spilltop", "demo", cwd=unpacked)
