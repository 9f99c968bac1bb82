"""The runs that spilltop remembers from day to day."""

from spilltop.diagnosis.history.listing import ListedRun, listed
from spilltop.history.store import Store, StoreError

__all__ = ["StoreError", "list_runs"]


def list_runs() -> list[ListedRun]:
    """Oldest first. It waits for the disk, and raises StoreError."""
    return listed(Store().read().values())
