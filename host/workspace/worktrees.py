"""A git worktree for one agent, removed only on proof that nothing in it changed."""

import asyncio
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event

from retinue.protocol.value import Value
from retinue.workspace import limits
from retinue.workspace.blocking import check, stoppable
from retinue.workspace.git import WorktreeError, git

# Inside the git directory, where neither `git status` nor a search of the project looks.
_FOLDER = "retinue-worktrees"
_SUBMODULE_MODE = "160000"


class Worktree(Value, frozen=True):
    """`path` is the checkout, and `root` the caller's folder within it.

    `base` is the commit that `branch` began at. `repository` is the git directory that all checkouts share.
    """

    path: str
    root: str
    branch: str
    base: str
    repository: str


Undo = list[Callable[[], object]]


async def create_worktree(caller_root: str | os.PathLike[str], name: str) -> Worktree:
    """A new worktree and branch at the caller's HEAD. `name` is any text, and only a hint."""
    return await _all_or_nothing(partial(_create, os.path.abspath(caller_root), name))


async def reopen_worktree(worktree: Worktree) -> Worktree:
    """Leaves a kept worktree as it is. Makes a removed one again, from its branch or else its base."""
    return await _all_or_nothing(partial(_reopen, worktree))


async def release_worktree(worktree: Worktree) -> bool:
    """Whether the worktree was kept. Once begun, a release finishes even if it is cancelled."""
    return await stoppable(lambda _: _release(worktree))


async def _all_or_nothing(make: Callable[[Undo, Event], Worktree]) -> Worktree:
    undo: Undo = []

    def take_back(_: Event) -> None:
        for step in reversed(undo):
            with suppress(WorktreeError, OSError):
                step()

    try:
        return await stoppable(partial(make, undo))
    except (Exception, asyncio.CancelledError) as error:
        await stoppable(take_back)
        if isinstance(error, OSError):
            raise WorktreeError(f"The worktree could not be made: {error}") from error
        raise


def _create(caller: str, name: str, undo: Undo, stop: Event) -> Worktree:
    try:
        top = git(caller, "rev-parse", "--show-toplevel", stop=stop)
    except WorktreeError as error:
        raise WorktreeError(
            f"A worktree needs a git repository, and none opens at {caller}: {error}"
        ) from error
    base = git(caller, "rev-list", "-1", "--ignore-missing", "HEAD", "--", stop=stop)
    if not base:
        raise WorktreeError(f"A worktree needs a commit to start from, and {top} has no commit yet.")
    repository = os.path.realpath(os.path.join(top, git(top, "rev-parse", "--git-common-dir", stop=stop)))
    slug = re.sub(r"[^a-z0-9]+", "-", name[:200].lower())[:40].strip("-") or "agent"
    unique = f"{slug}-{secrets.token_hex(4)}"
    path = os.path.join(repository, _FOLDER, unique)
    root = os.path.normpath(os.path.join(path, git(caller, "rev-parse", "--show-prefix", stop=stop)))
    # No slash in the branch, which a user's own branch named `retinue` would block.
    worktree = Worktree(path, root, f"retinue-{unique}", base, repository)
    _check_out(worktree, undo, stop)
    return worktree


def _reopen(worktree: Worktree, undo: Undo, stop: Event) -> Worktree:
    if os.path.lexists(worktree.path):
        _require_checkout(worktree)
        _make_root(worktree)
    else:
        _unregister(worktree)
        _check_out(worktree, undo, stop)
    return worktree


def _check_out(worktree: Worktree, undo: Undo, stop: Event) -> None:
    # Only the checkout can be stopped. It is the one long step, and it touches nothing shared.
    with _exclusive(worktree, stop):
        if not _branch_tip(worktree):
            undo.append(partial(_delete_branch, worktree))
            _git(worktree, "branch", "--no-track", worktree.branch, worktree.base)
        undo.append(partial(_discard, worktree))
        _git(worktree, "worktree", "add", "--quiet", "--no-checkout", worktree.path, worktree.branch)
    _git_inside(worktree, "reset", "--quiet", "--hard", "--no-recurse-submodules", stop=stop)
    _make_root(worktree)


def _make_root(worktree: Worktree) -> None:
    """The caller's folder may hold nothing that is committed, or be a link in that commit."""
    if os.path.realpath(worktree.root) != worktree.root:
        raise WorktreeError(f"{worktree.root} is a symbolic link, so it would not isolate the agent.")
    os.makedirs(worktree.root, exist_ok=True)


def _release(worktree: Worktree) -> bool:
    try:
        if _branch_tip(worktree) not in ("", worktree.base):
            return True
        if not os.path.lexists(worktree.path):
            _unregister(worktree)
        elif _unchanged(worktree):
            with _exclusive(worktree):
                _git(worktree, "worktree", "remove", worktree.path)
        else:
            return True
    except (WorktreeError, OSError):
        return True
    with suppress(
        WorktreeError, OSError
    ):  # the checkout is gone, and a branch left at the base holds no work
        _delete_branch(worktree)
    return False


def _unchanged(worktree: Worktree) -> bool:
    _require_checkout(worktree)
    inside = partial(_git_inside, worktree)
    if inside("rev-parse", "HEAD") != worktree.base:
        return False
    # Each option overrides a setting that could hide a change. An ignored file may be the agent's whole work.
    if inside("status", "--porcelain", "--untracked-files=normal", "--ignored", "--ignore-submodules=none"):
        return False
    index = inside("ls-files", "-v", "--stage", "-z").split("\0")[:-1]
    if any(_escapes_status(worktree, entry) for entry in index):
        return False
    # A commit that HEAD has since left may be recorded only in this worktree's reflog.
    visited = set(inside("rev-list", "--walk-reflogs", "HEAD", "--").split())
    return not inside("rev-list", "-1", *visited, f"^{worktree.base}", "--")


def _escapes_status(worktree: Worktree, index_entry: str) -> bool:
    """Whether a change could be here without `git status` showing it."""
    details, name = index_entry.split("\t", 1)
    tag, mode = details.split()[:2]
    path = os.path.join(worktree.path, name)
    if mode == _SUBMODULE_MODE and os.path.isdir(path) and os.listdir(path):  # it began as an empty folder
        return True
    assumed_unchanged, skipped = tag.islower(), tag == "S"
    return assumed_unchanged or (skipped and os.path.lexists(path))


def _require_checkout(worktree: Worktree) -> None:
    if not os.path.isfile(os.path.join(worktree.path, ".git")):
        raise WorktreeError(f"{worktree.path} exists but is no longer a git worktree.")
    _git_inside(worktree, "rev-parse", "HEAD")


def _discard(worktree: Worktree) -> None:
    shutil.rmtree(worktree.path, ignore_errors=True)
    _unregister(worktree)


def _unregister(worktree: Worktree) -> None:
    """Makes git forget a worktree whose folder is gone. `prune` would also forget the user's own."""
    with _exclusive(worktree):
        if f"worktree {worktree.path}\n" in _git(worktree, "worktree", "list", "--porcelain"):
            _git(worktree, "worktree", "remove", worktree.path)


def _delete_branch(worktree: Worktree) -> None:
    with _exclusive(worktree):
        if _branch_tip(worktree):  # git deletes it only if it is still at the base
            _git(worktree, "update-ref", "-d", f"refs/heads/{worktree.branch}", worktree.base)


def _branch_tip(worktree: Worktree) -> str:
    return _git(worktree, "for-each-ref", "--format=%(objectname)", f"refs/heads/{worktree.branch}")


def _git(worktree: Worktree, *arguments: str) -> str:
    return git(worktree.repository, *arguments, options=("--git-dir", worktree.repository))


def _git_inside(worktree: Worktree, *arguments: str, stop: Event | None = None) -> str:
    """Both places are spelled out, so that no setting can turn a reset on the user's own files."""
    places = ("--git-dir", os.path.join(worktree.path, ".git"), "--work-tree", worktree.path)
    return git(worktree.path, *arguments, options=places, stop=stop)


@contextmanager
def _exclusive(worktree: Worktree, stop: Event | None = None) -> Iterator[None]:
    """Git fails when it reads a worktree's entry that another git is halfway through writing."""
    from filelock import FileLock, Timeout

    if not os.path.isdir(worktree.repository):
        raise WorktreeError(f"The repository at {worktree.repository} is gone.")
    lock = FileLock(os.path.join(worktree.repository, f"{_FOLDER}.lock"))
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
