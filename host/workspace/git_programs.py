"""The programs that a repository's own git folder has git run when it only reads or checks out.

The `.git` of a clone has none, but that of an unpacked archive or a shared folder may.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from retinue.workspace.git import SUBMODULE_MODE, WorktreeError, git

_NAMES_A_PROGRAM = re.compile(
    r"core\.fsmonitor|diff\.(external|.*\.(command|textconv))|filter\..*\.(clean|smudge|process)"
    r"|gpg\.(.*\.)?program|hook\..*\.command|lfs\.(customtransfer|extension)\..*|remote\..*\.uploadpack",
    re.DOTALL,
)
_HARMLESS = re.compile(r"true|false|git-lfs (clean|smudge|filter-process)( --skip)?( -- %f)?|")
# With these git enters a submodule that only a commit names, and which is therefore not found here.
_ENTERS_OLD_SUBMODULES = re.compile(r"diff\.submodule=diff|status\.submodulesummary=(?!false$).*", re.DOTALL)
_INCLUDE = re.compile(r"include(if\..*)?\.path", re.DOTALL)
_HOOK_OF_READING = "post-index-change"  # `git diff` and `git status` refresh the index
_MOST_FILES = 100
_MOST_SUBMODULES = 1000


def own_programs(root: Path, project: Path) -> list[str]:
    """Gives a line for each, in the repository that git finds from `root` and in its submodules."""
    # Git may take any folder with a `HEAD` for a repository, and even a clone can bring one.
    if not any(map(os.path.lexists, (project / ".git", *(each / "HEAD" for each in (root, *root.parents))))):
        return []
    programs, folders, seen = [], [root], {Path(os.path.realpath(root))}
    for folder in folders:
        place = "" if folder == root else f", in {os.path.relpath(folder, root)}"
        try:
            programs += [program + place for program in _programs_at(folder)]
        except WorktreeError as error:
            programs.append(f"whatever its configuration names, which cannot be read{place}: {error}")
        found = _submodules(folder) - seen
        seen |= found
        folders += sorted(found)
        if len(folders) > _MOST_SUBMODULES:
            return [*programs, f"whatever its submodules name, which are more than {_MOST_SUBMODULES:,}"]
    return programs


def _programs_at(folder: Path) -> Iterator[str]:
    try:
        paths = git(str(folder), "rev-parse", "--git-common-dir", "--git-dir").split("\n")
    except WorktreeError:  # then git does nothing else here either
        return
    if len(paths) != 2:
        raise WorktreeError("the path of its git folder has a line break")
    shared, own = (folder / path for path in paths)
    hook_folders = [shared / "hooks"]
    for key, value in _entries([shared / "config", own / "config.worktree"]):
        if key == "core.hookspath":
            hook_folders.append(_top(folder) / os.path.expanduser(value))
        elif _NAMES_A_PROGRAM.fullmatch(key) and not _HARMLESS.fullmatch(value):
            yield f"{key} = {value}"
        elif _ENTERS_OLD_SUBMODULES.fullmatch(f"{key}={value}"):
            yield f"whatever a former submodule names, by {key} = {value}"
    hooks = (each / _HOOK_OF_READING for each in hook_folders)
    yield from (os.path.relpath(hook, folder) for hook in hooks if os.path.isfile(hook))


def _top(folder: Path) -> Path:
    try:
        return Path(git(str(folder), "rev-parse", "--show-toplevel"))
    except WorktreeError:  # it has no checkout
        return folder


def _submodules(folder: Path) -> set[Path]:
    """Finds those that `git status` enters. It goes by the index, whatever `.gitmodules` says."""
    try:
        entries = git(str(folder), "ls-files", "--stage", "--full-name", "-z", ":/").split("\0")
    except WorktreeError:
        return set()
    names = [entry.partition("\t")[2] for entry in entries if entry.startswith(SUBMODULE_MODE)]
    top = _top(folder) if names else folder
    return {Path(os.path.realpath(top / name)) for name in names if os.path.lexists(top / name / ".git")}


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
