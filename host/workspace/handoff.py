"""What an agent changed in its worktree, and how that gets to its caller."""

import filecmp
import os
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath

from retinue.processes.blocking import stoppable
from retinue.workspace import worktree_wording as wording
from retinue.workspace.git import (
    SUBMODULE_MODE,
    Worktree,
    WorktreeError,
    branch_tip,
    git_inside,
    git_shared,
    require_checkout,
)

# What tests and installs leave behind. Any other ignored file may be the agent's whole work.
_CACHES = (
    *("__pycache__", "*.pyc", ".*_cache", ".hypothesis", ".tox", ".nox", ".venv", "*.egg-info", ".coverage"),
    *("node_modules", ".cache", ".*-cache", ".eslintcache", "*.tsbuildinfo", ".next", ".turbo", ".gradle"),
    ".DS_Store",
)
_FALLBACK_AUTHOR = ("-c", "user.name=Retinue", "-c", "user.email=retinue@localhost")


def unchanged(worktree: Worktree) -> bool:
    require_checkout(worktree)
    inside = partial(git_inside, worktree)
    if inside("rev-parse", "HEAD") != worktree.base or any(_uncommitted(worktree)):
        return False
    if _hidden_from_status(worktree):
        return False
    # A commit that HEAD has since left may be recorded only in this worktree's reflog.
    visited = set(inside("rev-list", "--walk-reflogs", "HEAD", "--").split())
    return not inside("rev-list", "-1", *visited, f"^{worktree.base}", "--")


async def hand_over(worktree: Worktree) -> str:
    """Commits what the agent left in a kept worktree, and gives the words for its caller.

    Call it only once the agent's tools have ended. If git fails, the words say so. It is safe to repeat.
    """
    return await stoppable(lambda _: _hand_over(worktree))


def _hand_over(worktree: Worktree) -> str:
    try:
        head, left_out = "", []
        if os.path.lexists(worktree.path):
            require_checkout(worktree)
            edited, ignored = _uncommitted(worktree)
            if edited:
                _commit(worktree)
            head = git_inside(worktree, "rev-parse", "HEAD")  # the agent may have left its branch
            left_out = ignored + _hidden_from_status(worktree) + _uncommitted(worktree)[0]
        tip = branch_tip(worktree)
        work = [end for end in dict.fromkeys((tip, head)) if end and _has_own_commits(worktree, end)]
        changes = [line for end in work for line in _changes(worktree, end)]
    except (WorktreeError, OSError) as error:
        return wording.not_handed_over(worktree, str(error))
    names = [worktree.branch if end == tip else end for end in work]
    return wording.handed_over(worktree, names, list(dict.fromkeys(changes)), left_out)


def _has_own_commits(worktree: Worktree, head: str) -> bool:
    return bool(git_shared(worktree, "rev-list", "-1", head, f"^{worktree.base}", "--"))


def _changes(worktree: Worktree, head: str) -> list[str]:
    listed = git_shared(
        worktree, "diff-tree", "-r", "-z", "--name-status", "--no-renames", worktree.base, head
    )
    parts = listed.split("\0")[:-1]
    return [f"{letter} {name}" for letter, name in zip(parts[::2], parts[1::2], strict=True)]


def _commit(worktree: Worktree) -> None:
    inside = partial(git_inside, worktree)
    if inside("ls-files", "--unmerged"):
        raise WorktreeError(wording.UNRESOLVED)
    nested = (
        name for name in _hidden_from_status(worktree) if os.path.isdir(os.path.join(worktree.path, name))
    )
    inside("add", "--all", "--", ".", *(f":(exclude,literal){name}" for name in nested))
    if not inside("diff-index", "--cached", "--name-only", "HEAD", "--"):
        return
    try:
        inside("var", "GIT_AUTHOR_IDENT")
        inside("var", "GIT_COMMITTER_IDENT")
        author: tuple[str, ...] = ()
    except WorktreeError:
        author = _FALLBACK_AUTHOR
    message = wording.commit_message(worktree)
    # Signing could wait for a passphrase, and maintenance would outlive the call.
    inside(
        "commit", "--quiet", "--no-gpg-sign", "-m", message, options=(*author, "-c", "maintenance.auto=false")
    )


def _uncommitted(worktree: Worktree) -> tuple[list[str], list[str]]:
    """Lists the paths that a commit would take, and the ignored ones that are no caches."""
    # Python writes these even where nothing ignores them, and they belong in no commit.
    git_inside(worktree, "clean", "--force", "--quiet", "--", ":(glob)**/__pycache__/*.pyc")
    # Each option overrides a setting that could hide a change.
    # Git must not look inside a nested repository, whose configuration a sandboxed command may have written.
    options = ("--untracked-files=normal", "--ignored=matching", "--ignore-submodules=dirty", "--no-renames")
    entries = git_inside(worktree, "status", "--porcelain", "-z", *options).split("\0")[:-1]
    edited = [entry[3:] for entry in entries if not entry.startswith("!!")]
    ignored = [entry[3:] for entry in entries if entry.startswith("!!")]
    return edited, [name for name in ignored if not (_is_cache(worktree, name) or _is_copy(worktree, name))]


def _is_cache(worktree: Worktree, name: str) -> bool:
    named = any(fnmatchcase(part, cache) for part in PurePosixPath(name).parts for cache in _CACHES)
    return named or os.path.isfile(os.path.join(worktree.path, name, "CACHEDIR.TAG"))


def _is_copy(worktree: Worktree, name: str) -> bool:
    """Whether the caller has the very same file, as with those that `.worktreeinclude` brought."""
    own, original = Path(worktree.path, name), Path(worktree.source, name)
    if not worktree.source or not os.path.lexists(original):
        return False
    if own.is_symlink():
        return original.is_symlink() and own.readlink() == original.readlink()
    if own.is_dir():
        return all(_is_copy(worktree, os.path.join(name, each)) for each in os.listdir(own))
    return filecmp.cmp(own, original, shallow=False)


def _hidden_from_status(worktree: Worktree) -> list[str]:
    """Lists the paths at which a change could be without `git status` showing it."""
    hidden = []
    for entry in git_inside(worktree, "ls-files", "-v", "--stage", "-z").split("\0")[:-1]:
        details, name = entry.split("\t", 1)
        tag, mode = details.split()[:2]
        path = os.path.join(worktree.path, name)
        # A submodule began as an empty folder.
        filled = mode == SUBMODULE_MODE and os.path.isdir(path) and os.listdir(path)
        assumed_unchanged, skipped = tag.islower(), tag == "S"
        if filled or assumed_unchanged or (skipped and os.path.lexists(path)):
            hidden.append(name)
    return hidden
