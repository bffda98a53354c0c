"""Tells whether anything has come or gone in thousands of folders, without looking at each."""

import os
import sys
import threading
from contextlib import suppress

from retinue.processes.caller import c_call

_ON_NEW_OR_LOST_NAME = 0x3C0
_MOST_FOLDERS = 30_000  # the user's editor needs some of the kernel's watches too


class Changes:
    """Counts changes with inotify. Where that is missing or runs out, it reports a change every time."""

    def __init__(self) -> None:
        self._lock, self._count = threading.Lock(), 0
        self._events: int | None = None
        self._is_blind = sys.platform != "linux"

    def watch(self, folder: str) -> None:
        with self._lock:
            if not self._is_blind:
                self._is_blind = True
                with suppress(OSError):
                    self._events = self._events or c_call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
                    number = c_call(
                        "inotify_add_watch", self._events, os.fsencode(folder), _ON_NEW_OR_LOST_NAME
                    )
                    self._is_blind = number > _MOST_FOLDERS

    def count(self) -> int:
        """Gives a number that is the same as last time only if nothing has changed."""
        with self._lock, suppress(BlockingIOError):
            self._count += self._is_blind
            while self._events and os.read(self._events, 2**16):
                self._count += 1
        return self._count
