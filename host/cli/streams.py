"""What the command writes, and how it gives up."""

import asyncio
import contextlib
import io
import json
import os
import queue
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import msgspec
from loguru import logger

from retinue.display import text
from retinue.protocol.text import describe
from retinue.stores.base import TranscriptError
from retinue.transcript.secrets import Secrets

COMPLETED, FAILED, BAD_USAGE, NOT_PERMITTED, INTERRUPTED = 0, 1, 2, 3, 130
_MOST_UNREAD_PROGRESS = 8 * 2**20
_CUT = b"\nretinue: some lines were left out while nobody was reading\n"
_CHUNK_BYTES = 4096  # small, so that a slow reader is seen to make progress
_PATIENCE_SECONDS = 1.0
_TOLD_BY_CALLBACK = "retinue.mcp_client.client"

_stdout: "Outlet | None" = None


class UsageError(Exception):
    """The command cannot start. The message is one line that says what to change."""


def tell(message: str) -> None:
    """Writes a line on stderr, which nobody may be reading."""
    with contextlib.suppress(OSError):
        print(text.inert(message), file=sys.stderr, flush=True)


def warn(warning: str) -> None:
    tell(f"retinue: {text.line(warning, 2000)}")


# The last is given the library's logged warnings, on any thread. Whatever has the screen adds its own.
tellers: list[Callable[[str], object]] = [warn]


@contextlib.contextmanager
def troubles_told() -> Iterator[None]:
    """Shows the library's logged warnings, and turns an error into one line and an exit code."""

    def take(message: Any) -> None:
        words, raised = message.record["message"], message.record["exception"]
        tellers[-1](f"{words}: {describe(raised.value)}" if raised and raised.value else words)

    with contextlib.suppress(ValueError):
        logger.remove(0)  # loguru's own, which prints every level, with tracebacks
    sink = logger.add(take, level="WARNING", filter={"": False, "retinue": True, _TOLD_BY_CALLBACK: False})
    logger.enable("retinue")
    try:
        yield
    except BrokenPipeError:
        sys.exit(FAILED)
    except (UsageError, TranscriptError, OSError) as error:
        tell(f"retinue: {' '.join(str(error).splitlines())}")
        sys.exit(BAD_USAGE if isinstance(error, UsageError | TranscriptError) else FAILED)
    finally:
        logger.disable("retinue")
        logger.remove(sink)


def write(words: str, *, is_drawn: bool = False) -> None:
    """Writes lines on stdout: to a pipe in UTF-8, and to a terminal inert, unless we have drawn them."""
    words, is_terminal = words if words.endswith("\n") else f"{words}\n", sys.stdout.isatty()
    words = text.inert(words) if is_terminal and not is_drawn else words
    data = Secrets().remove(words.encode(sys.stdout.encoding if is_terminal else "utf-8", "replace"))
    if _stdout:
        _stdout.write(data)
    else:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def write_json(value: Any, *, indent: int | None = None) -> None:
    """Writes JSON in ASCII, so that it is exact and inert at once."""
    write(json.dumps(msgspec.to_builtins(value), indent=indent))


@contextlib.asynccontextmanager
async def unblocked() -> AsyncIterator[tuple["Outlet", "Outlet"]]:
    """Inside, `write` and `sys.stderr` return at once. Leaving waits for their readers."""
    global _stdout
    real = sys.stderr
    out = _stdout = Outlet(sys.stdout.fileno())
    # Two writers to one terminal or pipe would mix their lines.
    err = out if os.path.sameopenfile(sys.stdout.fileno(), real.fileno()) else Outlet(real.fileno())
    sys.stderr = io.TextIOWrapper(_Stderr(err), real.encoding, "backslashreplace", write_through=True)
    try:
        yield out, err
    finally:
        try:
            await err.emptied()
            await out.emptied()
        finally:
            sys.stderr, _stdout = real, None
            out.close()
            err.close()
    if out.error:
        raise out.error


class Outlet:
    """Writes to a file on a thread of its own, so that a reader's pause never holds up the event loop.

    After an `error`, what is written is dropped. Once it `is_hurried`, nobody waits for a stalled reader.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.is_hurried = descriptor, False
        self.error: OSError | None = None
        self.on_error: Callable[[], object] = lambda: None  # called on the thread
        self._queue: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._accepted = self._written = 0
        self._moved_at = time.monotonic()
        threading.Thread(target=self._work, name="retinue-output", daemon=True).start()

    @property
    def backlog(self) -> int:
        return 0 if self.error else self._accepted - self._written

    def write(self, data: bytes) -> None:
        if not self.backlog:
            self._moved_at = time.monotonic()
        if not self.error:
            self._accepted += len(data)
            self._queue.put(data)

    async def emptied(self, *, down_to: int = 0) -> None:
        while self.backlog > down_to:
            stalled = time.monotonic() - self._moved_at
            if self.is_hurried and stalled > _PATIENCE_SECONDS:
                return
            await asyncio.sleep(min(0.002 + stalled, 0.2))

    def close(self) -> None:
        self._queue.put(None)

    def _work(self) -> None:
        """Writes past Python's buffer, whose lock it would hold at exit if stuck on a full pipe."""
        try:
            for data in iter(self._queue.get, None):
                rest = memoryview(data)
                while rest:
                    rest = rest[(size := os.write(self.descriptor, rest[:_CHUNK_BYTES])) :]
                    self._written, self._moved_at = self._written + size, time.monotonic()
        except OSError as error:
            self.error = error
            self.on_error()


class _Stderr(io.RawIOBase):
    """Stands for stderr. It removes keys, and leaves out what would pile up unread."""

    name = "<stderr>"

    def __init__(self, outlet: Outlet) -> None:
        self._outlet, self._secrets, self._dropping = outlet, Secrets(), False

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._outlet.descriptor

    def isatty(self) -> bool:
        return os.isatty(self.fileno())

    def write(self, data: Any) -> int:
        was_dropping, self._dropping = self._dropping, self._outlet.backlog > _MOST_UNREAD_PROGRESS
        if not self._dropping:
            self._outlet.write(self._secrets.remove(bytes(data)))
        elif not was_dropping:
            self._outlet.write(_CUT)
        return len(data)
