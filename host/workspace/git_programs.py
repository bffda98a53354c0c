"""The programs that a repository's own git folder has git run when it only reads or checks out.

A clone has none, but an unpacked archive or a shared folder may.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from retinue.workspace.git import WorktreeError, git

_NAMES_A_PROGRAM = re.compile(
    r"core\.fsmonitor|diff\.(external|.*\.(command|textconv))|filter\..*\.(clean|smudge|process)"
    r"|gpg\.(.*\.)?program|hook\..*\.command|lfs\.(customtransfer|extension)\..*|remote\..*\.uploadpack",
    re.DOTALL,
)
_HARMLESS = re.compile(r"true|false|git-lfs (clean|smudge|filter-process)( --skip)?( -- %f)?|")
_INCLUDE = re.compile(r"include(if\..*)?\.path", re.DOTALL)
_HOOK_OF_READING = "post-index-change"  # `git diff` and `git status` refresh the index
_MOST_FILES = 100


def own_programs(top: Path) -> list[str]:
    """Gives a line for each. `top` is the top of a checkout, or a folder that is in no repository."""
    if not os.path.lexists(top / ".git"):
        return []
    try:
        paths = git(str(top), "rev-parse", "--git-common-dir", "--git-dir").split("\n")
    except WorktreeError:  # then git does nothing else here either
        return []
    shared, own = top / paths[0], top / paths[-1]
    programs, hook_folders = [], [shared / "hooks"]
    try:
        entries = list(_entries([shared / "config", own / "config.worktree"]))
    except WorktreeError as error:
        return [f"whatever its configuration names, which cannot be read: {error}"]
    for key, value in entries:
        if key == "core.hookspath":
            hook_folders.append(top / os.path.expanduser(value))
        elif _NAMES_A_PROGRAM.fullmatch(key) and not _HARMLESS.fullmatch(value):
            programs.append(f"{key} = {value}")
    hooks = (folder / _HOOK_OF_READING for folder in hook_folders)
    return programs + [os.path.relpath(hook, top) for hook in hooks if os.path.isfile(hook)]


def _entries(files: list[Path]) -> Iterator[tuple[str, str]]:
    """Reads configuration with every include, since its condition may hold in an agent's worktree."""
    seen: set[str] = set()
    while files:
        file = files.pop()
        if (real := os.path.realpath(file)) in seen or not os.path.isfile(file):
            continue
        seen.add(real)
        if len(seen) > _MOST_FILES:
            raise WorktreeError(f"it includes more than {_MOST_FILES} files")
        listed = git(os.sep, "config", "--file", str(file), "--no-includes", "--list", "-z")
        for key, _, value in (entry.partition("\n") for entry in listed.split("\0")):
            if _INCLUDE.fullmatch(key):
                files.append(file.parent / os.path.expanduser(value))
            yield key, value
