"""What the command writes, and how it gives up."""

import contextlib
import io
import json
import os
import sys
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from retinue.cli.outlet import Outlet, write_all
from retinue.display.text import inert
from retinue.transcript.secrets import Secrets

COMPLETED, FAILED, BAD_USAGE, NOT_PERMITTED, INTERRUPTED = 0, 1, 2, 3, 130
MOST_UNREAD = 2**20  # bytes, past which events wait
_MOST_UNREAD_PROGRESS = 8 * 2**20
_CUT = b"\nretinue: some lines were left out while nobody was reading\n"

_stdout: Outlet | None = None


class UsageError(Exception):
    """The command cannot start. The message is one line that says what to change."""


def tell(message: str) -> None:
    """A line on stderr, which nobody may be reading."""
    with contextlib.suppress(OSError):
        sys.stderr.write(f"{inert(message)}\n")
        sys.stderr.flush()


def write(text: str) -> None:
    """A line or more on stdout: inert on a terminal, and as it is, in UTF-8, anywhere else."""
    text = text if text.endswith("\n") else f"{text}\n"
    write_exactly(inert(text) if sys.stdout.isatty() else text)


def write_exactly(text: str) -> None:
    data = Secrets().remove(text.encode(sys.stdout.encoding if sys.stdout.isatty() else "utf-8", "replace"))
    if _stdout is None:
        write_all(sys.stdout.fileno(), data)
    else:
        _stdout.write(data)


def write_json(value: Any, *, indent: int | None = None) -> None:
    """In ASCII, so that it is exact and inert at once."""
    write(json.dumps(msgspec.to_builtins(value), indent=indent))


def stdout() -> Outlet:
    assert _stdout is not None, "only inside `unblocked`"
    return _stdout


@contextlib.asynccontextmanager
async def unblocked() -> AsyncIterator[tuple[Outlet, ...]]:
    """Inside, `write` and `sys.stderr` return at once. Leaving waits for their readers."""
    global _stdout
    real = sys.stderr
    out = _stdout = Outlet(sys.stdout.fileno())
    # Two writers to one terminal or pipe would mix their lines.
    err = out if os.path.sameopenfile(sys.stdout.fileno(), real.fileno()) else Outlet(real.fileno())
    sys.stderr = io.TextIOWrapper(
        _Stderr(err, real.fileno()), real.encoding, "backslashreplace", write_through=True
    )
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


class _Stderr(io.RawIOBase):
    name = "<stderr>"

    def __init__(self, outlet: Outlet, descriptor: int) -> None:
        self._outlet, self._descriptor = outlet, descriptor
        self._secrets = Secrets()
        self._dropping = False

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        was_dropping, self._dropping = self._dropping, self._outlet.backlog > _MOST_UNREAD_PROGRESS
        if not self._dropping:
            self._outlet.write(self._secrets.remove(bytes(data)))
        elif not was_dropping:
            self._outlet.write(_CUT)
        return len(data)
