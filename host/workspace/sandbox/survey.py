"""Finds the files that a command must not read or write. Mounts need paths, where rules have patterns."""

import os
import re
import time
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from threading import Event
from typing import Literal, NamedTuple

from retinue.processes.blocking import check
from retinue.system.shortage import raise_if_shortage
from retinue.tools.protected import PROTECTED_NAME
from retinue.tools.rules_paths import matcher_of
from retinue.workspace import limits, wording
from retinue.workspace.sandbox.changes import Changes

# What is "hidden" cannot be read, and what is "frozen" cannot be written. "packages" are installed ones.
Kind = Literal["hidden", "frozen", "packages"]
_Pending = list[tuple[str, int, bool]]  # folders, each with its depth and whether it is among packages

ANY_DEPTH = 10_000
_WILD = re.compile(r"(?<!\\)(\\\\)*[*?\[]")
_GIT_DATA = re.compile(r"(\A|/)\.git/(modules/.+/)?(objects|refs|logs|lfs|rr-cache|worktrees)\Z")
_MAY_BE_CACHE = re.compile(r"env|target|build|cache|py\d", re.IGNORECASE)
_MARKS_OF_CACHES = frozenset({"pyvenv.cfg", "CACHEDIR.TAG"})
_SETTLED_NANOSECONDS = 2 * 10**9  # a coarse clock would miss a second change within this time


class Scope(NamedTuple):
    """A folder to search for absolute glob patterns, down to `depth` levels.

    With a `label`, which stands for the folder at the start of a path, protected names are found as well.
    """

    top: str
    depth: int
    label: str | None = None
    denied: frozenset[str] = frozenset()
    frozen: frozenset[str] = frozenset()
    is_private: Callable[[Path], bool] | None = None


class _Listing(NamedTuple):
    stamp: tuple[int, int] | None
    found: dict[str, Kind]
    folders: _Pending


class Survey:
    """A search that lists a folder again only when it has changed, so a later one costs a `stat` a folder.

    Most folders are those of installed packages, and the kernel says when any of them needs even that.
    """

    def __init__(self, scope: Scope, changes: Changes) -> None:
        self._scope, self._changes = scope, changes
        self._is_denied, self._is_frozen = (matcher_of(each) for each in (scope.denied, scope.frozen))
        self._own: dict[str, _Listing] = {}
        self._installed: dict[str, _Listing] = {}
        self._among_packages: tuple[object, dict[str, Kind]] = (None, {})  # with the state that it is true of

    def run(self, stop: Event) -> dict[str, Kind]:
        found, own = self._walk([(self._scope.top, self._scope.depth, False)], self._own, 0, stop)
        tops = {folder: own[folder] for folder, kind in found.items() if kind == "packages"}
        state = (self._changes.count(), {folder: top.stamp or object() for folder, top in tops.items()})
        known_for, installed = self._among_packages
        if state != known_for:
            pending = [each for top in tops.values() for each in top.folders]
            installed, self._installed = self._walk(pending, self._installed, len(own), stop)
        self._own, self._among_packages = own, (state, installed)
        return found | installed

    def _walk(
        self, pending: _Pending, known: dict[str, _Listing], counted: int, stop: Event
    ) -> tuple[dict[str, Kind], dict[str, _Listing]]:
        """Searches the `pending` folders. It does not go on from the project's own into those of packages."""
        found, listings = dict[str, Kind](), dict[str, _Listing]()
        while pending:
            folder, depth, in_packages = pending.pop()
            try:
                status = os.stat(f"{folder}/.")  # which fails if it cannot be entered
                listing = known.get(folder)
                if listing is None or listing.stamp != (status.st_ino, status.st_ctime_ns):
                    check(stop)
                    listing = self._list(folder, status, depth, in_packages)
            except PermissionError:  # a command could still open what it knows to be in there
                found[folder] = "hidden"
                continue
            except OSError as error:
                raise_if_shortage(error)
                continue
            listings[folder] = listing
            if counted + len(listings) > limits.SURVEYED_FOLDERS:
                raise wording.refusal(wording.TOO_MANY_FOLDERS, self._scope.top, limits.SURVEYED_FOLDERS)
            found |= listing.found
            if found.get(folder) != "packages":
                pending += listing.folders
        return found, listings

    def _list(self, folder: str, status: os.stat_result, depth: int, in_packages: bool) -> _Listing:
        scope = self._scope
        is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NANOSECONDS
        listing = _Listing((status.st_ino, status.st_ctime_ns) if is_settled else None, {}, [])
        if in_packages:
            self._changes.watch(folder)
        with os.scandir(folder) as scan:
            entries = list(scan)
        is_frozen = folder != scope.top and self._is_guarded(folder, in_packages)
        if not (in_packages or is_frozen) and folder != scope.top and _holds_packages(folder, entries):
            listing.found[folder], in_packages = "packages", True
        if in_packages and not (scope.denied or scope.frozen):
            return listing
        for entry in entries:
            path, is_folder = entry.path, entry.is_dir(follow_symlinks=False)
            if self._is_denied(path) or (
                scope.is_private and not in_packages and scope.is_private(Path(path))
            ):
                listing.found[path] = "hidden"
                continue
            # A `.git` that is no folder could point git at any configuration.
            is_pointer = entry.name == ".git" and not is_folder and scope.label is not None
            if (is_pointer or self._is_guarded(path, in_packages)) and (not is_frozen or entry.is_symlink()):
                listing.found[path] = "frozen"
            if is_folder and depth and not _GIT_DATA.search(self._labelled(path)):
                listing.folders.append((path, depth - 1, in_packages))
        return listing

    def _is_guarded(self, path: str, in_packages: bool) -> bool:
        """A protected name among packages gets no mount, so that a package can still be removed."""
        goes_by_name = self._scope.label is not None and not in_packages
        return self._is_frozen(path) or bool(goes_by_name and PROTECTED_NAME.search(self._labelled(path)))

    def _labelled(self, path: str) -> str:
        return (self._scope.label or "") + path.removeprefix(self._scope.top)


def survey_of(scope: Scope) -> Survey:
    return _survey_of(scope, os.getpid())


@lru_cache(maxsize=128)
def _survey_of(scope: Scope, process: int) -> Survey:
    """Keeps one for each process, or a forked child would take the news of changes from its parent."""
    return Survey(scope, _changes_of(process))


_changes_of = cache(lambda process: Changes())


def reach_of(pattern: str) -> tuple[str, int | None]:
    """Gives the folder in which the first wildcard stands, and how far below it a match may lie.

    A pattern with no wildcard gives its own path and `None`.
    """
    parts = pattern.split("/")
    fixed = next((index for index, part in enumerate(parts) if _WILD.search(part)), len(parts))
    start = re.sub(r"\\(.)", r"\1", "/".join(parts[:fixed])) or "/"
    if fixed == len(parts):
        return start, None
    return start, ANY_DEPTH if "**" in parts else len(parts) - fixed - 1


def _holds_packages(folder: str, entries: list[os.DirEntry[str]]) -> bool:
    """Whether packages are installed in it. The name must fit too: a command can leave a mark anywhere."""
    name = os.path.basename(folder)
    is_marked = _MAY_BE_CACHE.search(name) and any(entry.name in _MARKS_OF_CACHES for entry in entries)
    return name == "node_modules" or bool(is_marked)
