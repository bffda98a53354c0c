"""The files under a folder that a search should see."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import Event

from retinue.processes.blocking import check
from retinue.workspace import limits
from retinue.workspace.git import WorktreeError, git
from retinue.workspace.globs import Glob
from retinue.workspace.paths import Bounds


class OutOfTime(Exception):
    pass


def sorted_entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((entry for entry in entries if entry.name != ".git"), key=lambda entry: entry.name)


def walk(
    bounds: Bounds, start: Path, pattern: Glob, deadline: float, stop: Event, *, reading: bool = False
) -> Iterator[str]:
    """Regular files in name order, less what is hidden or git ignores. Links to folders are not followed."""
    in_repository = any(os.path.lexists(folder / ".git") for folder in (start, *start.parents))
    ignored = _ignored(str(start), stop) if in_repository else set()
    pending = sorted_entries(start)[::-1]
    above = os.path.join(start, "")
    while pending:
        check(stop)
        if time.monotonic() > deadline:
            raise OutOfTime
        entry = pending.pop()
        if entry.path in ignored:
            continue
        here = entry.path.removeprefix(above)
        if not entry.is_dir(follow_symlinks=False):
            if (
                pattern.matches(here)
                and _is_readable_file(bounds, entry)
                and bounds.shows(entry, reading=reading)
            ):
                yield entry.path
        elif pattern.may_match_under(here) and not bounds.hides(Path(entry), reading=reading):
            if os.path.lexists(os.path.join(entry.path, ".git")):  # it has ignore rules of its own
                ignored |= _ignored(entry.path, stop)
            with suppress(OSError):
                pending += sorted_entries(entry.path)[::-1]


def _is_readable_file(bounds: Bounds, entry: os.DirEntry[str]) -> bool:
    if not entry.is_symlink():
        return entry.is_file()
    return os.path.isfile(entry.path) and bounds.may_read(Path(os.path.realpath(entry.path)))


def _ignored(folder: str, stop: Event) -> set[str]:
    """Nothing without a working git, or if the folder is itself ignored: then it was asked for by name."""
    arguments = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    try:
        names = git(folder, *arguments, stop=stop, timeout=limits.SEARCH_SECONDS / 2).split("\0")
    except WorktreeError:
        return set()
    return set() if "./" in names else {os.path.join(folder, name.rstrip("/")) for name in names}
