"""The `git` command."""

import os
from threading import Event

from retinue.protocol.text import one_line
from retinue.workspace import limits
from retinue.workspace.processes import run_process

# Nothing that a repository's configuration names as a hook runs on Retinue's behalf.
_OPTIONS = ("--no-optional-locks", "-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=false")


class WorktreeError(Exception):
    """Git could not do what was asked. The message gives the cause."""


def git(
    folder: str,
    *arguments: str,
    options: tuple[str, ...] = (),
    stop: Event | None = None,
    timeout: float = limits.GIT_SECONDS,
) -> str:
    """What git printed, less the last newline."""
    output, errors = bytearray(), bytearray()
    try:
        code = run_process(
            ["git", *_OPTIONS, *options, *arguments],
            cwd=folder,
            timeout=timeout,
            stop=stop or Event(),
            output=output.extend,
            errors=errors.extend,
        )
    except OSError as error:
        raise WorktreeError(f"git could not be run in {folder}: {error}") from error
    if code is None:
        raise WorktreeError(f"git {arguments[0]} did not finish in {timeout:g} s")
    if code != 0:
        cause = one_line(errors.decode(errors="replace"), 500) or f"exit code {code}"
        raise WorktreeError(f"git {arguments[0]} failed: {cause}")
    return os.fsdecode(bytes(output)).removesuffix("\n")
