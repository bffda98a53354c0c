"""Threads for blocking work. Unlike an executor's they end when idle, and stuck work cannot block exit."""

import threading
from collections import deque
from collections.abc import Callable

from loguru import logger

_IDLE_SECONDS = 0.5


class Workers:
    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._jobs: deque[Callable[[], object]] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._threads = self._idle = 0
        self.taken = 0  # jobs so far, by which a watcher tells busy from stuck

    @property
    def waiting(self) -> int:
        return len(self._jobs)

    def submit(self, job: Callable[[], object]) -> bool:
        """False if it has to wait for a thread."""
        with self._changed:
            self._jobs.append(job)
            if self._idle >= len(self._jobs):
                self._changed.notify()
                return True
            if self._threads >= self._limit:
                return False
        return self.grow()

    def grow(self) -> bool:
        with self._changed:
            self._threads += 1
        try:
            threading.Thread(target=self._work, name="retinue-worker", daemon=True).start()
        except RuntimeError:  # the process is at its limit of threads
            with self._changed:
                self._threads -= 1
            return False
        return True

    def _work(self) -> None:
        while job := self._next():
            try:
                job()
            except BaseException:
                logger.exception("Work on a thread failed")
            del job

    def _next(self) -> Callable[[], object] | None:
        with self._changed:
            if not self._jobs:
                self._idle += 1
                self._changed.wait(_IDLE_SECONDS)
                self._idle -= 1
            if not self._jobs:
                self._threads -= 1
                return None
            self.taken += 1
            return self._jobs.popleft()
