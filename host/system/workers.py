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
        self._lock = threading.Lock()
        self._threads = 0
        self._idle: list[threading.Lock] = []  # each waits to acquire its own
        self.taken = 0  # jobs so far, by which a watcher tells busy from stuck

    @property
    def waiting(self) -> int:
        return len(self._jobs)

    def submit(self, job: Callable[[], object]) -> bool:
        """Queues a job. Gives False if it has to wait for a thread."""
        with self._lock:
            self._jobs.append(job)
            if self._idle:
                self._idle.pop().release()  # the last to have worked, so that those not needed end
                return True
            if self._threads >= self._limit:
                return False
        return self.grow()

    def grow(self) -> bool:
        with self._lock:
            self._threads += 1
        try:
            threading.Thread(target=self._work, name="retinue-worker", daemon=True).start()
        except RuntimeError:  # the process is at its limit of threads
            with self._lock:
                self._threads -= 1
            return False
        return True

    def _work(self) -> None:
        bell = threading.Lock()
        bell.acquire()
        while job := self._next(bell):
            try:
                job()
            except BaseException:
                logger.exception("Work on a thread failed")
            del job

    def _next(self, bell: threading.Lock) -> Callable[[], object] | None:
        """Waits for a job. Gives None if none comes for a while, and then this thread ends."""
        while True:
            with self._lock:
                if self._jobs:
                    self.taken += 1
                    return self._jobs.popleft()
                self._idle.append(bell)
            if not bell.acquire(timeout=_IDLE_SECONDS):
                with self._lock:
                    if bell in self._idle:
                        self._idle.remove(bell)
                        self._threads -= 1
                        return None
                bell.acquire()  # it was rung just too late
