"""A few threads for jobs that may hang. Unlike an executor's, they never hold up the exit."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")

BACKLOG = 32
CLOSE_WAIT_S = 2.0


class Workers(Generic[T]):
    def __init__(self, name: str, do: Callable[[T], None], count: int = 1) -> None:
        self.dropped = 0
        self._do = do
        self._jobs: SimpleQueue[T | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._work, name=name, daemon=True) for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def put(self, job: T) -> None:
        if self._jobs.qsize() < BACKLOG:
            self._jobs.put(job)
        else:
            self.dropped += 1

    def close(self) -> None:
        """Gives the jobs that are left a moment."""
        deadline = time.monotonic() + CLOSE_WAIT_S
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            self._do(job)
