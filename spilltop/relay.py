"""Keeps work out of the main thread, where a signal raises an exception at any point.

One that is raised inside `threading` can leave a lock held, and the exit then hangs or fails.
"""

import threading
from collections.abc import Iterator
from queue import SimpleQueue  # written in C, and so safe to interrupt
from typing import TypeVar

T = TypeVar("T")


def on_own_thread(items: Iterator[T]) -> Iterator[T]:
    """Each item is made when it is asked for, so none pile up behind a slow reader."""
    asked: SimpleQueue[None] = SimpleQueue()
    made: SimpleQueue[T | Exception] = SimpleQueue()

    def make() -> None:
        try:
            while True:
                asked.get()
                made.put(next(items))
        except Exception as ending:
            made.put(ending)

    threading.Thread(target=make, name="frames", daemon=True).start()
    while True:
        asked.put(None)
        item = made.get()
        if isinstance(item, StopIteration):
            return
        if isinstance(item, Exception):
            raise item
        yield item
