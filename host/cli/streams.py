"""What the command writes, and how it gives up."""

import contextlib
import json
import os
import sys
from typing import Any

import msgspec

from retinue.display.text import inert

COMPLETED, FAILED, BAD_USAGE, INTERRUPTED = 0, 1, 2, 130


class UsageError(Exception):
    """The command cannot start. The message is one line that says what to change."""


def tell(message: str) -> None:
    """A line on stderr, which nobody may be reading."""
    with contextlib.suppress(OSError):
        print(inert(message), file=sys.stderr, flush=True)


def write(text: str) -> None:
    """A line or more on stdout: inert on a terminal, and as it is, in UTF-8, anywhere else."""
    text = text if text.endswith("\n") else f"{text}\n"
    write_exactly(inert(text) if sys.stdout.isatty() else text)


def write_exactly(text: str) -> None:
    data = text.encode(sys.stdout.encoding if sys.stdout.isatty() else "utf-8", "replace")
    # Past Python's buffer, whose lock a writer that is stuck on a full pipe would hold at exit.
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(sys.stdout.fileno(), rest) :]


def write_json(value: Any, *, indent: int | None = None) -> None:
    """In ASCII, so that it is exact and inert at once."""
    write(json.dumps(msgspec.to_builtins(value), indent=indent))
