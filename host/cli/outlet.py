"""Output that never holds up the event loop, however long its reader pauses."""

import asyncio
import os
import queue
import threading
import time
from collections.abc import Callable

_CHUNK_BYTES = 4096  # small, so that a slow reader is seen to make progress
_PATIENCE_SECONDS = 1.0


def write_all(descriptor: int, data: bytes) -> None:
    """Past Python's buffer, whose lock a writer that is stuck on a full pipe would hold at exit."""
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


class Outlet:
    """A file that a thread of its own writes to. After an `error`, what is written is dropped."""

    def __init__(self, descriptor: int) -> None:
        self.error: OSError | None = None
        self.on_error: Callable[[], object] | None = None  # called on the thread
        self._descriptor = descriptor
        self._chunks: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._accepted = self._written = 0
        self._moved_at = time.monotonic()
        self._hurried = False
        threading.Thread(target=self._work, name="retinue-output", daemon=True).start()

    @property
    def backlog(self) -> int:
        return self._accepted - self._written

    def write(self, data: bytes) -> None:
        if not self.backlog:
            self._moved_at = time.monotonic()
        self._accepted += len(data)
        self._chunks.put(data)

    def hurry(self) -> None:
        """From now on, nobody waits for a reader that has stopped reading."""
        self._hurried = True

    async def emptied(self, *, down_to: int = 0) -> None:
        while self.backlog > down_to:
            stalled = time.monotonic() - self._moved_at
            if self._hurried and stalled > _PATIENCE_SECONDS:
                return
            await asyncio.sleep(min(0.002 + stalled, 0.2))

    def close(self) -> None:
        self._chunks.put(None)

    def _work(self) -> None:
        while (data := self._chunks.get()) is not None:
            for start in range(0, len(data), _CHUNK_BYTES):
                chunk = data[start : start + _CHUNK_BYTES]
                if self.error is None:
                    self._send(chunk)
                self._written += len(chunk)
                self._moved_at = time.monotonic()

    def _send(self, chunk: bytes) -> None:
        try:
            write_all(self._descriptor, chunk)
        except OSError as error:
            self.error = error
            if self.on_error:
                self.on_error()
