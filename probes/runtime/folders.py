"""Where spilltop keeps things between runs."""

import os
from pathlib import Path

from spilltop.probes.runtime.privilege import is_root


def cache_folder() -> Path:
    return _folder("XDG_CACHE_HOME", "~/.cache")


def state_folder() -> Path:
    return _folder("XDG_STATE_HOME", "~/.local/state")


def make_room_for(file: Path) -> None:
    """Makes its folder. Raises OSError where spilltop must not write."""
    if not file.is_absolute():
        raise FileNotFoundError("this user has no home")
    if is_another_users(file):
        raise PermissionError("root writes nothing in another user's folder")
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)


def is_another_users(path: Path) -> bool:
    """sudo can keep the user's home, where root's files would be in the way."""
    return is_root() and next(p for p in (path, *path.parents) if p.exists()).stat().st_uid != 0


def _folder(variable: str, default: str) -> Path:
    given = os.environ.get(variable, "")  # XDG says to ignore a relative one
    # Unlike Path's, this expanduser does not raise for a user with no home.
    return Path(given if given.startswith("/") else os.path.expanduser(default), "spilltop")  # noqa: PTH111
