"""The work of `read_file`. It holds one page in memory, whatever the size of the file or its lines."""

import io
import time
from threading import Event
from typing import TextIO

from retinue.processes.blocking import check
from retinue.protocol.attachments import LARGEST_ATTACHMENT, Attachment, media_type_of
from retinue.tools import ToolError
from retinue.workspace import limits, wording
from retinue.workspace.paths import Bounds, explained, open_file, open_text_file

_CHUNK = 2**16


def read_attachment(bounds: Bounds, path: str) -> Attachment | None:
    """The file, if it is an image or a PDF. It is named by its path, which tells two of one name apart."""
    with explained(path), open_file(real := bounds.for_reading(path), path) as file:
        if not media_type_of(head := file.read(12)):
            return None
        data = head + file.read(LARGEST_ATTACHMENT)
    try:
        return Attachment(data, name=bounds.shown(str(real)))
    except ValueError as error:
        raise ToolError(f"{error}.") from None


def read_page(bounds: Bounds, path: str, offset: int, limit: int, column: int, stop: Event) -> str:
    with (
        explained(path),
        open_text_file(bounds.for_reading(path), path) as raw,
        io.TextIOWrapper(raw, encoding="utf-8-sig", errors="replace") as file,
    ):
        _skip_to(file, offset, column, stop)
        rows: list[str] = []
        room = limits.PAGE_CHARACTERS
        number = offset
        while line := file.readline(limits.PAGE_CHARACTERS + 1):
            text = line.removesuffix("\n")
            row = f"{number}\t{text}"
            if rows and (len(rows) == limit or len(row) > room):
                return "\n".join([*rows, wording.more_lines(number)])
            if len(text) > limits.PAGE_CHARACTERS:
                return f"{row[:-1]}\n{wording.more_of_line(number, column + limits.PAGE_CHARACTERS)}"
            rows.append(row)
            room -= len(row) + 1
            number += 1
    if rows:
        return "\n".join(rows)
    if column > 1:
        raise ToolError(wording.past_last_column(offset, column))
    if offset > 1:
        raise ToolError(wording.past_last_line(offset, offset - 1))
    return wording.EMPTY_FILE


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
            raise ToolError(wording.past_last_line(offset, passed + within_line))
        within_line = not piece.endswith("\n")
        passed += not within_line
    left = column - 1
    while left:
        piece = advance(min(left, _CHUNK))
        if not piece or piece.endswith("\n"):
            raise ToolError(wording.past_last_column(offset, column))
        left -= len(piece)
