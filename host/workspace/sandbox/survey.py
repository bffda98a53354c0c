"""Finds the files that a command must not read or write. Mounts need paths, where rules have patterns."""

import os
import re
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from threading import Event
from typing import Literal, NamedTuple

from retinue.tools import ToolError
from retinue.tools.protected import has_protected_name
from retinue.tools.rules_paths import matcher_of
from retinue.workspace import limits, wording
from retinue.workspace.blocking import check

# Neither "denied" nor "private" can be read. A command may not make what would be "denied" or "frozen".
Kind = Literal["denied", "private", "frozen"]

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
    denied: frozenset[str]
    frozen: frozenset[str]
    label: str | None = None
    is_private: Callable[[Path], bool] | None = None


class _Listing(NamedTuple):
    stamp: tuple[int, int] | None
    found: dict[str, Kind]
    folders: list[tuple[str, int, bool]]


class Survey:
    """It lists a folder again only when that has changed, so a later search costs one `stat` a folder."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._is_denied, self._is_frozen = _matcher(scope.denied), _matcher(scope.frozen)
        self._listings: dict[str, _Listing] = {}

    def run(self, stop: Event, *, with_caches: bool) -> dict[str, Kind]:
        """The caches are folders of installed packages and the like, which hold most of a project's files."""
        found: dict[str, Kind] = {}
        listings, pending = {}, [(self._scope.top, self._scope.depth, False)]
        while pending:
            folder, depth, in_cache = pending.pop()
            if in_cache and not with_caches:
                continue
            try:
                status = os.stat(f"{folder}/.")  # which fails if it cannot be entered
                listing = self._listings.get(folder)
                if listing is None or listing.stamp != (status.st_ino, status.st_ctime_ns):
                    check(stop)
                    listing = self._list(folder, status, depth, in_cache)
            except PermissionError:  # a command could still open what it knows to be in there
                found[folder] = "private"
                continue
            except OSError:
                continue
            listings[folder] = listing
            if len(listings) > limits.SURVEYED_FOLDERS:
                raise ToolError(wording.too_many_folders(self._scope.top))
            found |= listing.found
            pending += listing.folders
        self._listings = listings if with_caches else self._listings | listings
        return found

    def kind_of(self, path: str, *, in_cache: bool = False) -> Kind | None:
        scope = self._scope
        if self._is_denied(path):
            return "denied"
        if self._is_frozen(path):
            return "frozen"
        is_named = scope.label is not None and not in_cache and has_protected_name(self._labelled(path))
        return "frozen" if is_named else None

    def _list(self, folder: str, status: os.stat_result, depth: int, in_cache: bool) -> _Listing:
        scope = self._scope
        is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NANOSECONDS
        listing = _Listing((status.st_ino, status.st_ctime_ns) if is_settled else None, {}, [])
        with os.scandir(folder) as scan:
            entries = list(scan)
        in_cache = in_cache or (folder != scope.top and _is_cache(os.path.basename(folder), entries))
        if in_cache and not (scope.denied or scope.frozen):  # installed packages are not the project's set-up
            return listing
        is_frozen = folder != scope.top and self.kind_of(folder, in_cache=in_cache)
        for entry in entries:
            is_folder, kind = entry.is_dir(follow_symlinks=False), self.kind_of(entry.path, in_cache=in_cache)
            if entry.name == ".git" and not is_folder and scope.label is not None:
                kind = kind or "frozen"  # it could point git at any configuration
            if scope.is_private and not in_cache and kind != "denied" and scope.is_private(Path(entry)):
                kind = "denied" if kind and not is_frozen else "private"
            if kind and (kind != "frozen" or not is_frozen or entry.is_symlink()):
                listing.found[entry.path] = kind
            if (
                is_folder
                and depth
                and kind in (None, "frozen")
                and not _GIT_DATA.search(self._labelled(entry.path))
            ):
                listing.folders.append((entry.path, depth - 1, in_cache))
        return listing

    def _labelled(self, path: str) -> str:
        return (self._scope.label or "") + path.removeprefix(self._scope.top)


survey_of = lru_cache(maxsize=128)(Survey)


def reach_of(pattern: str) -> tuple[str, int | None]:
    """The folder in which the first wildcard stands, and how far below it a match may lie.

    A pattern with no wildcard gives its own path and `None`.
    """
    parts = pattern.split("/")
    fixed = next((index for index, part in enumerate(parts) if _WILD.search(part)), len(parts))
    start = re.sub(r"\\(.)", r"\1", "/".join(parts[:fixed])) or "/"
    if fixed == len(parts):
        return start, None
    return start, ANY_DEPTH if "**" in parts else len(parts) - fixed - 1


def _is_cache(name: str, entries: list[os.DirEntry[str]]) -> bool:
    """The name must fit too, since a command can leave a mark anywhere."""
    is_marked = _MAY_BE_CACHE.search(name) and any(entry.name in _MARKS_OF_CACHES for entry in entries)
    return name == "node_modules" or bool(is_marked)


def _matcher(patterns: frozenset[str]) -> Callable[[str], bool]:
    return matcher_of(patterns, any_case=True) if patterns else lambda _: False
