"""The `git` command."""

import os
import shutil
from functools import lru_cache
from threading import Event

from retinue.processes.environment import environment
from retinue.processes.running import Job, capture
from retinue.protocol.text import one_line
from retinue.workspace import limits

# Nothing that a repository's configuration names as a hook runs on Retinue's behalf.
_OPTIONS = ("--no-optional-locks", "-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=false")
# A partial clone fetches what it lacks, by whatever program its configuration names.
_NO_FETCHING = {"GIT_ALLOW_PROTOCOL": "none"}


class WorktreeError(Exception):
    """Git could not do what was asked. The message gives the cause."""


def git(
    folder: str,
    *arguments: str,
    options: tuple[str, ...] = (),
    given: str = "",
    stop: Event | None = None,
    timeout: float = limits.GIT_SECONDS,
) -> str:
    """What git printed, less the last newline."""
    words = [_program(os.environ.get("PATH")), *_OPTIONS, *options, *arguments]
    try:
        job = Job(words, folder, timeout, environment() | _NO_FETCHING)
        code, output, errors = capture(job, stop or Event(), given.encode())
    except OSError as error:
        raise WorktreeError(f"git could not be run in {folder}: {error}") from error
    if code is None:
        raise WorktreeError(f"git {arguments[0]} did not finish in {timeout:g} s")
    if code != 0:
        cause = one_line(errors, 500) or f"exit code {code}"
        raise WorktreeError(f"git {arguments[0]} failed: {cause}")
    return os.fsdecode(output).removesuffix("\n")


@lru_cache(maxsize=8)
def _program(path: str | None) -> str:
    """It is looked up once, since a sandboxed command can put a `git` in a project's folder on the path."""
    return shutil.which("git", path=path) or "git"
