"""A prompt, from the command line and stdin."""

import fcntl
import os
import sys
import termios
from collections.abc import Sequence
from pathlib import Path

from retinue.cli.hosting import Plan
from retinue.cli.streams import UsageError
from retinue.protocol import Attachment

STDIN = "-"


def read(plan: Plan, prompt: str, more: str | None) -> str:
    """What is piped in is data, so it is never taken for a command or for its arguments."""
    if more not in (None, STDIN):
        raise UsageError("the prompt is one argument: put it in quotes. Only - may follow it, to add stdin")
    parts = [] if prompt == STDIN else [plan.expand(prompt)]
    if STDIN in (prompt, more):
        parts.append(sys.stdin.buffer.read().decode("utf-8-sig", "replace"))
    if not (whole := "\n\n".join(part for part in parts if part)).strip():
        raise UsageError("the prompt is blank")
    return whole


def attachments(files: Sequence[Path]) -> list[Attachment]:
    try:
        return [Attachment.from_path(file) for file in files]
    except (OSError, ValueError) as error:
        raise UsageError(f"--attach: {error}") from None


def is_input_waiting() -> bool:
    """Nothing is read, since it may be meant for the loop that runs this command."""
    try:
        descriptor = sys.stdin.fileno()
        return not os.isatty(descriptor) and any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    except (OSError, ValueError):
        return False
