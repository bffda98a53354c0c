"""The record of a worktree, and git run on it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event

from retinue.processes.blocking import check
from retinue.protocol.value import Value
from retinue.workspace import limits
from retinue.workspace.git import WorktreeError, git

# Test runners skip whatever is under `.git`, and elsewhere in the project would find each test twice.
WORKTREES = "~/.retinue/worktrees"


class Worktree(Value, frozen=True):
    """`path` is the checkout, and `root` the caller's folder within it.

    `base` is the commit that `branch` began at. `repository` is the git directory that all checkouts share.
    `source` is the top of the caller's checkout.
    """

    path: str
    root: str
    branch: str
    base: str
    repository: str
    source: str = ""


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
    """Both places are spelled out, so that no setting can turn a reset on the user's own files."""
    places = ("--git-dir", os.path.join(worktree.path, ".git"), "--work-tree", worktree.path)
    return git(worktree.path, *arguments, options=places + options, stop=stop)


@contextmanager
def exclusive(worktree: Worktree, stop: Event | None = None) -> Iterator[None]:
    """Git fails when it reads a worktree's entry that another git is halfway through writing."""
    from filelock import FileLock, Timeout

    if not os.path.isdir(worktree.repository):
        raise WorktreeError(f"The repository at {worktree.repository} is gone.")
    lock = FileLock(os.path.join(worktree.repository, "retinue-worktrees.lock"))
    deadline = time.monotonic() + limits.GIT_SECONDS
    while not lock.is_locked:
        if stop is not None:
            check(stop)
        if time.monotonic() > deadline:
            raise WorktreeError(f"Another process holds {lock.lock_file}.")
        with suppress(Timeout):
            lock.acquire(timeout=0.1, poll_interval=0.01)
    try:
        yield
    finally:
        lock.release()
