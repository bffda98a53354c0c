"""The work of `list_files`, `glob` and `grep`."""

import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from threading import BoundedSemaphore, Event
from typing import NamedTuple
from weakref import WeakValueDictionary

from retinue.processes.blocking import check
from retinue.processes.helper import BARE_PYTHON
from retinue.processes.running import Job, capture
from retinue.protocol.text import excerpt, one_line
from retinue.tools import ToolError
from retinue.workspace import limits, wording
from retinue.workspace.git import WorktreeError, git
from retinue.workspace.globs import Glob, is_literal, split_fixed
from retinue.workspace.paths import Bounds, explained, require_regular

_WORKER = os.path.join(os.path.dirname(__file__), "grep_worker.py")
_TURNS_OF_PROCESS = BoundedSemaphore(limits.SEARCHES_IN_PROCESS)
_TURNS_OF_CONVERSATION: WeakValueDictionary[object, BoundedSemaphore] = WeakValueDictionary()
_BREAKS_A_ROW = re.compile(r"[\x00-\x1f\x85\u2028\u2029\ud800-\udfff]")  # the last are bytes that are no text
_Row = tuple[str, int, int, str, int]  # as grep_worker.py writes it


class Query(NamedTuple):
    pattern: str
    ignore_case: bool
    context: int
    files_only: bool


class _OutOfTime(ToolError):
    pass


class Search:
    """Runs one call. A `conversation` gets only a few turns, so its slow searches hold up no other's.

    A model gets the page that begins at `offset`. With `whole`, code gets all from there on, and no notes.
    """

    def __init__(self, bounds: Bounds, conversation: object, offset: int, whole: bool) -> None:
        self._bounds, self._offset, self._whole = bounds, offset, whole
        self._most_rows = limits.WHOLE_ROWS if whole else limits.PAGE_ROWS
        self._skipped: list[str] = []  # the names of what could not be searched
        turns = BoundedSemaphore(limits.SEARCHES_AT_ONCE)
        self._turns = _TURNS_OF_CONVERSATION.setdefault(conversation, turns)

    def list_folder(self, path: str, stop: Event) -> str:
        with explained(path):
            entries = list(filter(self._bounds.shows, _sorted_entries(self._bounds.for_listing(path))))
        names = (self._one_row(each.name) + ("/" if os.path.isdir(each) else "") for each in entries)
        return self._page(islice(names, self._offset, None), wording.EMPTY_FOLDER)

    def find_files(self, pattern: str, path: str, stop: Event) -> str:
        fixed, wild = split_fixed(pattern)
        bounds, base = self._bounds, os.path.join(path, fixed)
        start, glob = bounds.for_listing(base), Glob(wild or "*")
        with explained(base), self._turn(stop) as deadline:
            found: Iterable[str]
            if fixed and not start.is_dir() and bounds.for_listing(path).is_dir():
                found = ()
            elif is_literal(wild) and os.path.isfile(start / wild):  # it counts even if git ignores it
                bounds.for_listing(str(start / wild))
                found = [str(start / wild)]
            else:
                found = self._walk(start, glob, deadline, stop, reading=False)
            page = self._page(map(self._name, islice(found, self._offset, None)), wording.NO_FILES)
        return self._with_skipped([page])

    def find_text(self, query: Query, path: str, glob: str, stop: Event) -> str:
        start = self._bounds.for_reading(path)
        wanted = Glob(glob if "/" in glob else f"**/{glob or '*'}")
        with explained(path), self._turn(stop) as deadline:
            if start.is_dir():
                files = list(self._walk(start, wanted, deadline, stop, reading=True))
            else:
                require_regular(start.stat(), path)
                files = [str(start)]
            found, finished = self._match(files, query, deadline, stop)
        rows = []
        for kind, index, number, text, column in found:
            if kind == "invalid":
                raise ToolError(wording.BAD_REGEX.format(one_line(text, 300)))
            if kind == "too-much":
                raise ToolError(wording.TOO_MUCH_FOR_CODE.format(limits.WHOLE_BYTES >> 20, "MiB"))
            name, mark = self._name(files[index]), ":" if kind == "match" else "-"
            if kind == "skipped":
                self._skipped.append(name)
            else:
                text = wording.CUT_LINE.format(text, column) if column else text
                rows.append(name if query.files_only else f"{name}{mark}{number}{mark}{text}")
        parts = [self._page(rows, wording.NO_MATCHES)] if rows or finished else []
        return self._with_skipped(parts, finished)

    def _with_skipped(self, parts: list[str], finished: bool = True) -> str:
        if skipped := self._skipped:
            size, listed = limits.SEARCHED_FILE_BYTES >> 20, excerpt(", ".join(skipped), 300)
            parts.append(wording.NOT_SEARCHED.format(size, len(skipped), listed))
        if not finished:
            raise ToolError("\n".join([*parts, wording.SEARCH_TIMED_OUT]))
        if skipped and self._whole:  # code would not notice a note
            raise ToolError("\n".join(parts))
        return "\n".join(parts)

    def _match(self, files: list[str], query: Query, deadline: float, stop: Event) -> tuple[list[_Row], bool]:
        """Gives the worker's rows, with one too many if there are more, and whether it finished."""
        seconds = deadline - time.monotonic()
        request = query._asdict() | {
            "files": files,
            "context": 0 if query.files_only else query.context,
            "offset": self._offset,
            "rows": self._most_rows + 1,
            "whole_lines": self._whole,
            "room": limits.WHOLE_BYTES,
            "largest": limits.SEARCHED_FILE_BYTES,
            "seconds": max(int(seconds), 0) + 5,
        }
        job = Job([*BARE_PYTHON, _WORKER], os.sep, seconds)
        code, output, errors = capture(job, stop, json.dumps(request).encode())
        if code:
            raise ToolError(wording.SEARCH_FAILED.format(one_line(errors[-300:], 300) or f"exit code {code}"))
        return [json.loads(line) for line in output.split(b"\n")[:-1]], code is not None

    @contextmanager
    def _turn(self, stop: Event) -> Iterator[float]:
        """Waits for a turn, and gives the time by which the search must end."""
        with ExitStack() as held:
            for turns in (self._turns, _TURNS_OF_PROCESS):
                while not turns.acquire(timeout=0.1):
                    check(stop)
                held.callback(turns.release)
            yield time.monotonic() + limits.SEARCH_SECONDS

    def _walk(self, start: Path, glob: Glob, deadline: float, stop: Event, *, reading: bool) -> Iterator[str]:
        """Yields files in name order, less what is hidden or git ignores. It follows no link to a folder."""
        in_repository = any(os.path.lexists(folder / ".git") for folder in (start, *start.parents))
        ignored = _ignored(str(start), stop) if in_repository else set()
        pending, bounds = _sorted_entries(start)[::-1], self._bounds
        above = os.path.join(start, "")
        while pending:
            check(stop)
            if time.monotonic() > deadline:
                raise _OutOfTime(wording.SEARCH_TIMED_OUT)
            if (entry := pending.pop()).path in ignored:
                continue
            here = entry.path.removeprefix(above)
            if not entry.is_dir(follow_symlinks=False):
                if glob.matches(here) and self._is_file(entry) and bounds.shows(entry, reading=reading):
                    yield entry.path
            elif glob.may_match_under(here) and not bounds.hides(Path(entry), reading=reading):
                if os.path.lexists(os.path.join(entry.path, ".git")):  # it has ignore rules of its own
                    ignored |= _ignored(entry.path, stop)
                try:
                    pending += _sorted_entries(entry.path)[::-1]
                except OSError:
                    if os.path.isdir(entry.path):  # or it has just been deleted
                        self._skipped.append(f"{self._name(entry.path)}/")

    def _is_file(self, entry: os.DirEntry[str]) -> bool:
        if not entry.is_symlink():
            return entry.is_file()
        return os.path.isfile(entry.path) and self._bounds.may_read(Path(os.path.realpath(entry.path)))

    def _name(self, path: str) -> str:
        return self._one_row(self._bounds.shown(path))

    def _one_row(self, name: str) -> str:
        """Quotes a name that could pass for two, and for a model one with an invisible character."""
        is_plain = not _BREAKS_A_ROW.search(name) if self._whole else name.isprintable()
        return excerpt(name if is_plain else json.dumps(name), limits.PATH_CHARACTERS)

    def _page(self, rows: Iterable[str], if_none: str) -> str:
        shown: list[str] = []
        room = limits.PAGE_CHARACTERS
        try:
            for row in rows:
                room -= 0 if self._whole else len(row) + 1
                if room < 0 or len(shown) == self._most_rows:
                    if self._whole:
                        raise ToolError(wording.TOO_MUCH_FOR_CODE.format(self._most_rows, "lines"))
                    return "\n".join([*shown, wording.MORE_ENTRIES.format(self._offset + len(shown))])
                shown.append(row)
        except _OutOfTime as error:
            raise ToolError("\n".join([*shown, str(error)])) from None
        if shown or self._whole:
            return "\n".join(shown)
        return wording.PAST_LAST_ENTRY.format(self._offset) if self._offset else if_none


def _sorted_entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((entry for entry in entries if entry.name != ".git"), key=lambda entry: entry.name)


def _ignored(folder: str, stop: Event) -> set[str]:
    """Gives what git ignores in a folder. If that is the folder itself, it was asked for, and is shown."""
    arguments = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    try:
        names = git(folder, *arguments, stop=stop, timeout=limits.SEARCH_SECONDS / 2).split("\0")
    except WorktreeError:
        return set()
    return set() if "./" in names else {os.path.join(folder, name.rstrip("/")) for name in names}
