"""The work of `list_files`, `glob` and `grep`."""

import json
import os
import time
from collections.abc import Iterable
from itertools import islice
from threading import BoundedSemaphore, Event
from typing import NamedTuple

from retinue.processes.helper import BARE_PYTHON
from retinue.processes.running import Job, capture
from retinue.protocol.text import excerpt
from retinue.tools import ToolError
from retinue.workspace import limits, wording
from retinue.workspace.globs import Glob, is_literal, split_fixed
from retinue.workspace.paths import Bounds, explained, require_regular
from retinue.workspace.turns import turn
from retinue.workspace.walking import OutOfTime, sorted_entries, walk

_WORKER = os.path.join(os.path.dirname(__file__), "grep_worker.py")
_ROWS = 1000


class Query(NamedTuple):
    pattern: str
    ignore_case: bool
    context: int
    files_only: bool
    offset: int


def list_folder(bounds: Bounds, path: str, offset: int) -> str:
    with explained(path):
        entries = list(filter(bounds.shows, sorted_entries(bounds.for_listing(path))))
    names = (_one_row(entry.name) + ("/" if os.path.isdir(entry) else "") for entry in entries[offset:])
    return _page(names, offset, wording.EMPTY_FOLDER)


def find_files(
    bounds: Bounds, pattern: str, path: str, offset: int, share: BoundedSemaphore, stop: Event
) -> str:
    fixed, wild = split_fixed(pattern)
    base = os.path.join(path, fixed)
    start, glob = bounds.for_listing(base), Glob(wild or "*")
    with explained(base), turn(share, stop) as deadline:
        if fixed and not start.is_dir() and bounds.for_listing(path).is_dir():
            return wording.NO_FILES
        # A file that is named in full counts even if git ignores it.
        if is_literal(wild) and os.path.isfile(start / wild):
            bounds.for_listing(str(start / wild))
            return _page([_one_row(bounds.shown(str(start / wild)))][offset:], offset, wording.NO_FILES)
        found = islice(walk(bounds, start, glob, deadline, stop), offset, None)
        return _page((_one_row(bounds.shown(file)) for file in found), offset, wording.NO_FILES)


def find_text(
    bounds: Bounds, query: Query, path: str, glob: str, share: BoundedSemaphore, stop: Event
) -> str:
    start = bounds.for_reading(path)
    wanted = Glob(glob if "/" in glob else f"**/{glob or '*'}")
    with explained(path), turn(share, stop) as deadline:
        if start.is_dir():
            try:
                files = list(walk(bounds, start, wanted, deadline, stop, reading=True))
            except OutOfTime:
                raise ToolError(wording.SEARCH_TIMED_OUT) from None
        else:
            require_regular(start.stat(), path)
            files = [str(start)]
        found, finished = _match(files, query, deadline, stop)

    rows, skipped = [], []
    for kind, index, number, text, column in found:
        if kind == "invalid":
            raise ToolError(wording.bad_regex(text))
        name = _one_row(bounds.shown(files[index]))
        if kind == "skipped":
            skipped.append(name)
        elif query.files_only:
            rows.append(name)
        else:
            mark = ":" if kind == "match" else "-"
            rows.append(f"{name}{mark}{number}{mark}{wording.cut_line(text, column) if column else text}")
    parts = [_page(rows, query.offset, wording.NO_MATCHES)] if rows or finished else []
    if skipped:
        parts.append(wording.not_searched(skipped))
    if not finished:
        raise ToolError("\n".join([*parts, wording.SEARCH_TIMED_OUT]))
    return "\n".join(parts)


def _match(
    files: list[str], query: Query, deadline: float, stop: Event
) -> tuple[list[tuple[str, int, int, str, int]], bool]:
    """The worker's rows, and whether it finished in time."""
    seconds = deadline - time.monotonic()
    request = query._asdict() | {
        "files": files,
        "context": 0 if query.files_only else query.context,
        "rows": _ROWS + 1,
        "largest": limits.SEARCHED_FILE_BYTES,
        "seconds": max(int(seconds), 0) + 5,
    }
    job = Job([*BARE_PYTHON, _WORKER], os.sep, seconds)
    code, output, errors = capture(job, stop, json.dumps(request).encode())
    if code:
        raise ToolError(wording.search_failed(errors[-300:] or f"exit code {code}"))
    return [json.loads(line) for line in output.split(b"\n")[:-1]], code is not None


def _one_row(name: str) -> str:
    """A name with a newline in it must not pass for two."""
    return excerpt(name if name.isprintable() else json.dumps(name), limits.PATH_CHARACTERS)


def _page(rows: Iterable[str], offset: int, if_none: str) -> str:
    shown: list[str] = []
    room = limits.PAGE_CHARACTERS
    try:
        for row in rows:
            room -= len(row) + 1
            if room < 0 or len(shown) == _ROWS:
                shown.append(wording.more_entries(offset + len(shown)))
                break
            shown.append(row)
    except OutOfTime:
        raise ToolError("\n".join([*shown, wording.SEARCH_TIMED_OUT])) from None
    return "\n".join(shown) or (wording.past_last_entry(offset) if offset else if_none)
