"""A git worktree for one agent, removed only on proof that nothing in it changed.

It is planned first and made afterwards, so that a caller can record it in between. While a checkout is
being made or removed, a mark beside it says that it holds no work, so after a crash it can be cleared away.
"""

import asyncio
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from threading import Event

from retinue.processes.blocking import check, stoppable
from retinue.workspace import limits
from retinue.workspace.git import (
    WORKTREES,
    Worktree,
    WorktreeError,
    branch_tip,
    git,
    git_inside,
    git_shared,
    require_checkout,
)
from retinue.workspace.handoff import unchanged

_INCLUDE = ".worktreeinclude"

Undo = list[Callable[[], object]]


async def plan_worktree(caller_root: str | os.PathLike[str], name: str) -> Worktree:
    """Says where a new worktree at the caller's HEAD will be, and makes nothing. `name` is only a hint."""
    return await stoppable(partial(_plan, os.path.abspath(caller_root), name))


async def require_own(worktree: Worktree, caller_root: str | os.PathLike[str]) -> None:
    """Refuses a record that no plan could have made here. Git would run, and delete, wherever it said."""
    planned, (folder, name) = await plan_worktree(caller_root, ""), os.path.split(worktree.path)
    if not (
        (folder, worktree.repository) == (os.path.dirname(planned.path), planned.repository)
        and worktree.source in ("", planned.source)
        and Path(os.path.normpath(worktree.root)).is_relative_to(worktree.path)
        and re.fullmatch(r"retinue-([a-z0-9-]+) \1 [0-9a-f]+", f"{worktree.branch} {name} {worktree.base}")
    ):
        raise WorktreeError(f"{worktree.path} is not one of this project's worktrees.")


async def reopen_worktree(worktree: Worktree) -> Worktree:
    """Makes a planned, removed or half-made worktree from its branch or base. A whole one stays."""
    return await _all_or_nothing(partial(_reopen, worktree))


async def release_worktree(worktree: Worktree) -> bool:
    """Removes it if nothing changed, and gives True if it was kept. A cancel does not stop this midway."""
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


def _plan(caller: str, name: str, stop: Event) -> Worktree:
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
    project = _slug(os.path.basename(repository.removesuffix("/.git")))
    digest = hashlib.sha256(os.fsencode(repository)).hexdigest()[:8]
    unique = f"{_slug(name)}-{secrets.token_hex(4)}"
    path = os.path.realpath(Path(WORKTREES, f"{project}-{digest}", unique).expanduser())
    root = os.path.normpath(os.path.join(path, git(caller, "rev-parse", "--show-prefix", stop=stop)))
    # No slash in the branch, which a user's own branch named `retinue` would block.
    return Worktree(path, root, f"retinue-{unique}", base, repository, top)


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name[:200].lower())[:40].strip("-") or "agent"


def _reopen(worktree: Worktree, undo: Undo, stop: Event) -> Worktree:
    if _mark(worktree).exists():
        _discard(worktree)
    if os.path.lexists(worktree.path):
        require_checkout(worktree)
        _make_root(worktree)
    else:
        _unregister(worktree)
        _check_out(worktree, undo, stop)
    return worktree


def _check_out(worktree: Worktree, undo: Undo, stop: Event) -> None:
    _prepare_folder(worktree)
    undo.append(partial(_mark(worktree).unlink, missing_ok=True))
    _mark(worktree).touch()
    # Only the checkout can be stopped. It is the one long step, and it touches nothing shared.
    with _exclusive(worktree, stop):
        if not branch_tip(worktree):
            undo.append(partial(_delete_branch, worktree))
            git_shared(worktree, "branch", "--no-track", worktree.branch, worktree.base)
        undo.append(partial(_discard, worktree))
        git_shared(worktree, "worktree", "add", "--quiet", "--no-checkout", worktree.path, worktree.branch)
    git_inside(worktree, "reset", "--quiet", "--hard", "--no-recurse-submodules", stop=stop)
    _make_root(worktree)
    _copy_included(worktree, stop)
    _mark(worktree).unlink()


def _copy_included(worktree: Worktree, stop: Event) -> None:
    """Copies the ignored files that `.worktreeinclude` names, in the syntax of `.gitignore`."""
    source = worktree.source
    if not source or not os.path.isfile(os.path.join(source, _INCLUDE)):
        return
    included, ignored = (
        set(git(source, "ls-files", "-z", "--others", "--ignored", option, stop=stop).split("\0"))
        for option in (f"--exclude-from={_INCLUDE}", "--exclude-standard")
    )
    for name in included & ignored:
        check(stop)
        original, copy = Path(source, name), Path(worktree.path, name)
        # A link in the commit could lead the copy out of the worktree.
        if original.is_file() and copy.resolve() == copy and not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(original, copy, follow_symlinks=False)


def _prepare_folder(worktree: Worktree) -> None:
    folder = Path(worktree.path).parent
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / ".gitignore").write_text("*\n")  # the home folder may itself be in a repository
    # Node looks for packages in each folder above, and an install in the worktree still makes its own.
    packages = Path(worktree.repository).parent / "node_modules"
    if packages.is_dir():
        with suppress(FileExistsError):
            (folder / packages.name).symlink_to(packages)


def _mark(worktree: Worktree) -> Path:
    return Path(f"{worktree.path}.incomplete")


def _make_root(worktree: Worktree) -> None:
    """Makes the agent's folder, since the caller's may hold nothing that is committed."""
    if os.path.realpath(worktree.root) != worktree.root:
        raise WorktreeError(f"{worktree.root} is a symbolic link, so it would not isolate the agent.")
    os.makedirs(worktree.root, exist_ok=True)


def _release(worktree: Worktree) -> bool:
    try:
        if _mark(worktree).exists():
            _discard(worktree)
        if branch_tip(worktree) not in ("", worktree.base):
            return True
        if not os.path.lexists(worktree.path):
            _unregister(worktree)
        elif unchanged(worktree):
            _remove(worktree)
        else:
            return True
    except (WorktreeError, OSError):
        return True
    # The checkout is gone, and a branch left at the base holds no work.
    with suppress(WorktreeError, OSError):
        _delete_branch(worktree)
    return False


def _remove(worktree: Worktree) -> None:
    with _exclusive(worktree):
        _mark(worktree).touch()
        try:
            git_shared(worktree, "worktree", "remove", worktree.path)
        finally:
            _mark(worktree).unlink()


def _discard(worktree: Worktree) -> None:
    """Removes it by hand, since git will not remove what it has half made, and a killed git leaves locks."""
    shutil.rmtree(worktree.path, ignore_errors=True)
    with _exclusive(worktree):
        shutil.rmtree(Path(worktree.repository, "worktrees", Path(worktree.path).name), ignore_errors=True)
        Path(worktree.repository, "refs/heads", f"{worktree.branch}.lock").unlink(missing_ok=True)
    if os.path.lexists(worktree.path):
        raise WorktreeError(f"{worktree.path} is half made, and cannot be removed.")
    _mark(worktree).unlink(missing_ok=True)


def _unregister(worktree: Worktree) -> None:
    """Makes git forget a worktree whose folder is gone. `prune` would also forget the user's own."""
    with _exclusive(worktree):
        if f"worktree {worktree.path}\n" in git_shared(worktree, "worktree", "list", "--porcelain"):
            git_shared(worktree, "worktree", "remove", worktree.path)


def _delete_branch(worktree: Worktree) -> None:
    with _exclusive(worktree):
        if branch_tip(worktree):  # git deletes it only if it is still at the base
            git_shared(worktree, "update-ref", "-d", f"refs/heads/{worktree.branch}", worktree.base)


def _exclusive(worktree: Worktree, stop: Event | None = None) -> AbstractContextManager[object]:
    """Locks the repository, since git fails on a worktree's entry that another git is still writing."""
    from filelock import FileLock, Timeout

    if not os.path.isdir(worktree.repository):
        raise WorktreeError(f"The repository at {worktree.repository} is gone.")
    lock = FileLock(os.path.join(worktree.repository, "retinue-worktrees.lock"))
    try:
        return lock.acquire(limits.GIT_SECONDS, 0.01, cancel_check=stop.is_set if stop else None)
    except Timeout:
        raise WorktreeError(f"Another process holds {lock.lock_file}.") from None
