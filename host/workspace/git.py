"""The `git` command, and the record of a worktree to run it on."""

import os
import shutil
from functools import lru_cache
from threading import Event

from retinue.processes.environment import environment
from retinue.processes.running import Job, capture
from retinue.protocol.text import one_line
from retinue.protocol.value import Value
from retinue.system.shortage import raise_if_shortage
from retinue.workspace import limits

# Nothing that a repository's configuration names as a hook runs on Retinue's behalf.
_OPTIONS = ("--no-optional-locks", "-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=false")
# A partial clone fetches what it lacks, by whatever program its configuration names.
_NO_FETCHING = {"GIT_ALLOW_PROTOCOL": "none"}
# Test runners skip whatever is under `.git`, and elsewhere in the project would find each test twice.
WORKTREES = "~/.retinue/worktrees"
SUBMODULE_MODE = "160000"


class Worktree(Value, frozen=True):
    """An agent's own checkout. `path` is its top, and `root` the caller's folder within it.

    `base` is the commit that `branch` began at. `repository` is the git directory that all checkouts share.
    `source` is the top of the caller's checkout.
    """

    path: str
    root: str
    branch: str
    base: str
    repository: str
    source: str = ""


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
    """Runs git, and gives what it printed, less the last newline."""
    words = [_program(os.environ.get("PATH")), *_OPTIONS, *options, *arguments]
    try:
        job = Job(words, folder, timeout, environment() | _NO_FETCHING)
        code, output, errors = capture(job, stop or Event(), given.encode())
    except OSError as error:
        raise_if_shortage(error)
        raise WorktreeError(f"git could not be run in {folder}: {error}") from error
    if code is None:
        raise WorktreeError(f"git {arguments[0]} did not finish in {timeout:g} s")
    if code != 0:
        cause = one_line(errors, 500) or f"exit code {code}"
        raise WorktreeError(f"git {arguments[0]} failed: {cause}")
    return os.fsdecode(output).removesuffix("\n")


@lru_cache(maxsize=8)
def _program(path: str | None) -> str:
    """Looks git up only once, since a sandboxed command could put another in a folder on the path."""
    return shutil.which("git", path=path) or "git"


def require_checkout(worktree: Worktree) -> None:
    if not os.path.isfile(os.path.join(worktree.path, ".git")):
        raise WorktreeError(f"{worktree.path} exists but is no longer a git worktree.")
    git_inside(worktree, "rev-parse", "HEAD")


def branch_tip(worktree: Worktree) -> str:
    return git_shared(worktree, "for-each-ref", "--format=%(objectname)", f"refs/heads/{worktree.branch}")


def git_shared(worktree: Worktree, *arguments: str) -> str:
    return git(worktree.repository, *arguments, options=("--git-dir", worktree.repository))


def git_inside(
    worktree: Worktree, *arguments: str, options: tuple[str, ...] = (), stop: Event | None = None
) -> str:
    """Runs git with both places spelled out, so that no setting can turn a reset on the user's files."""
    places = ("--git-dir", os.path.join(worktree.path, ".git"), "--work-tree", worktree.path)
    return git(worktree.path, *arguments, options=places + options, stop=stop)
