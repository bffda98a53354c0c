"""The work of `read_file`. It holds one page in memory, whatever the size of the file or its lines."""

import io
import time
from collections.abc import MutableMapping
from pathlib import Path
from threading import Event
from typing import NamedTuple, TextIO

from retinue.processes.blocking import check
from retinue.protocol.attachments import LARGEST_ATTACHMENT, Attachment, media_type_of
from retinue.protocol.limits import MAX_RESULT_CHARACTERS
from retinue.tools import ToolError
from retinue.workspace import limits, wording
from retinue.workspace.paths import Bounds, explained, open_file, open_text_file
from retinue.workspace.writing import digest_of

_CHUNK = 2**16


class Span(NamedTuple):
    """This is the part of a file that is wanted. With `whole`, code gets all of that, and no notes."""

    offset: int
    column: int
    limit: int | None
    whole: bool


def read(
    bounds: Bounds, path: str, span: Span, seen: MutableMapping[str, str], stop: Event
) -> str | Attachment:
    """Reads a page, and puts the file's digest in `seen`, which lets the agent replace the file."""
    with explained(path):
        name = bounds.shown(str(real := bounds.for_reading(path)))
        digest = digest_of(real)  # first, so that a change in between counts as unseen
        news = {name: digest} if digest else {}
        if span.offset == span.column == 1:  # even if it is refused, or no binary file could ever be replaced
            seen.update(news)
        result = _attachment(real, path, name) or _page(real, path, span, stop)
    seen.update(news)
    return result


def _attachment(real: Path, path: str, name: str) -> Attachment | None:
    """Gives the file as an attachment, if it is an image or a PDF."""
    with open_file(real, path) as file:
        if not media_type_of(head := file.read(12)):
            return None
        try:
            return Attachment(head + file.read(LARGEST_ATTACHMENT), name=name)
        except ValueError as error:
            raise ToolError(f"{error}.") from None


def _page(real: Path, path: str, span: Span, stop: Event) -> str:
    offset, column, limit, whole = span
    room = size = MAX_RESULT_CHARACTERS if whole else limits.PAGE_CHARACTERS
    rows: list[str] = []
    with open_text_file(real, path) as raw, io.TextIOWrapper(raw, "utf-8-sig", "replace") as file:
        _skip_to(file, offset, column, stop)
        while not (whole and len(rows) == limit) and (line := file.readline(size + 1)):
            check(stop)
            number, text = offset + len(rows), line.removesuffix("\n")
            row = f"{number}\t{text}"
            if whole and len(row) > room:
                raise ToolError(wording.TOO_MUCH_FOR_CODE.format(size, "characters"))
            if rows and (len(rows) == limit or len(row) > room):
                return "\n".join([*rows, wording.MORE_LINES.format(number)])
            if len(text) > size:
                return f"{row[:-1]}\n{wording.MORE_OF_LINE.format(number, column + size)}"
            rows.append(row)
            room -= len(row) + 1
    if not rows and column > 1:
        raise ToolError(wording.PAST_LAST_COLUMN.format(offset, column))
    if not rows and offset > 1:
        raise ToolError(wording.PAST_LAST_LINE.format(offset, offset - 1))
    return "\n".join(rows) if rows or whole else wording.EMPTY_FILE


def _skip_to(file: TextIO, offset: int, column: int, stop: Event) -> None:
    deadline = time.monotonic() + limits.SEARCH_SECONDS

    def advance(size: int) -> str:
        check(stop)
        if time.monotonic() > deadline:
            raise ToolError(wording.READ_TIMED_OUT)
        return file.readline(size)

    passed, within_line = 0, False
    while passed < offset - 1:
        if not (piece := advance(_CHUNK)):
            raise ToolError(wording.PAST_LAST_LINE.format(offset, passed + within_line))
        within_line = not piece.endswith("\n")
        passed += not within_line
    left = column - 1
    while left:
        piece = advance(min(left, _CHUNK))
        if not piece or piece.endswith("\n"):
            raise ToolError(wording.PAST_LAST_COLUMN.format(offset, column))
        left -= len(piece)
