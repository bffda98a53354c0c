"""Threads for blocking work. Unlike an executor's they end when idle, and stuck work cannot block exit."""

import queue
import threading
from collections.abc import Callable

from loguru import logger

_IDLE_SECONDS = 0.5


class Workers:
    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._jobs = queue.SimpleQueue[Callable[[], object]]()
        self._lock = threading.Lock()
        self._threads = self._unfinished = 0
        self.taken = 0  # jobs so far, by which a watcher tells busy from stuck

    @property
    def waiting(self) -> int:
        return self._jobs.qsize()

    def submit(self, job: Callable[[], object]) -> bool:
        """False if it has to wait for a thread."""
        with self._lock:
            self._unfinished += 1
            has_thread, is_full = self._unfinished <= self._threads, self._threads >= self._limit
        self._jobs.put(job)
        return has_thread or (not is_full and self.grow())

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
        while job := self._next():
            try:
                job()
            except BaseException:
                logger.exception("Work on a thread failed")
            del job
            with self._lock:
                self._unfinished -= 1

    def _next(self) -> Callable[[], object] | None:
        """None if this thread is to end."""
        while True:
            try:
                job = self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._unfinished < self._threads:
                        self._threads -= 1
                        return None
            else:
                self.taken += 1
                return job
