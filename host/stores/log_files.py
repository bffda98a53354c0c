"""Reading one log's file, in either direction, and mending its end.

The file is opened again for each page, so a reader that pauses holds no descriptor. Pages are read under
`quiet`, which the process's own writer holds while a batch is half written.
"""

import codecs
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import BinaryIO

import msgspec

from retinue.protocol.records import FORMAT_VERSION
from retinue.stores.disk import failure, open_private, write_at

_PAGE_BYTES = 2**18
_SMALL_BYTES = 2**13
_LINE_STARTS = (b'{"v":', b'{"id":')


class _Head(msgspec.Struct):
    id: int | None = None
    v: int = FORMAT_VERSION


_decode_head = msgspec.json.Decoder(_Head).decode


def _head(line: bytes) -> _Head:
    try:
        return _decode_head(line)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return _Head()


def number_of(line: bytes) -> int | None:
    return _head(line).id


def _open(path: str) -> BinaryIO:
    return open(path, "rb", opener=open_private)


def read_forward(path: str, after: int, quiet: AbstractContextManager[object]) -> Iterator[bytes]:
    position = None
    while True:
        try:
            with quiet, _open(path) as file:
                start = file.seek(_place_before(file, after) if position is None else position)
                lines = file.readlines(_PAGE_BYTES)
                position = file.tell()
        except FileNotFoundError:
            return
        except OSError as error:
            raise failure("read", path, error) from error
        if lines and not start:
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
        for line in lines:
            if after and (number := number_of(line)) is not None:
                if number <= after:
                    continue
                after = 0
            if line and not line.isspace():
                yield line.rstrip(b"\r\n")
        # What follows a line that another process is still writing is no line of its own.
        if position - start < _PAGE_BYTES or not lines[-1].endswith(b"\n"):
            return


def _place_before(file: BinaryIO, after: int) -> int:
    """Finds by bisection the start of a line shortly before the first one numbered above `after`."""
    low, high = 0, file.seek(0, os.SEEK_END) if after else 0
    while high - low > _SMALL_BYTES:
        middle = file.seek((low + high) // 2)
        file.readline()
        while (line := file.readline()).isspace():
            pass
        if (number := number_of(line)) is not None and number <= after:
            low = file.tell()
        else:
            high = middle
    return low


def read_backward(path: str, quiet: AbstractContextManager[object]) -> Iterator[tuple[int, bytes]]:
    """Yields each line with its offset, from the last to the first."""
    position, size = None, _SMALL_BYTES
    later: list[bytes] = []  # the pieces of a line that began before the pages read so far
    while position != 0:
        try:
            with quiet:
                position, page = _page_before(path, position, size)
        except FileNotFoundError:
            return
        except OSError as error:
            raise failure("read", path, error) from error
        size = min(size * 2, _PAGE_BYTES)
        pieces, end = page.split(b"\n"), position + len(page)
        for place in reversed(range(len(pieces))):
            later.append(pieces[place])
            start = end - len(pieces[place])
            end = start - 1
            if place or not position:
                line = b"".join(reversed(later))
                later.clear()
                line = line if start else line.removeprefix(codecs.BOM_UTF8)
                if line and not line.isspace():
                    yield start, line.rstrip(b"\r")


def _page_before(path: str, end: int | None, size: int) -> tuple[int, bytes]:
    """Gives a page's offset and bytes. A file object would take twice the system calls."""
    file = open_private(path, os.O_RDONLY)
    try:
        end = os.fstat(file).st_size if end is None else end
        start = max(0, end - size)
        return start, os.pread(file, end - start, start)
    finally:
        os.close(file)


class End(msgspec.Struct, frozen=True, gc=False):
    """Where a log ends. `number` is the last line's, or None if this release may not add to the file."""

    size: int
    number: int | None
    was_torn: bool = False


def mend_end(path: str) -> End:
    """Cuts a torn last line off, and sees that the file ends in a line end."""
    try:
        size = os.stat(path).st_size
    except FileNotFoundError:
        return End(0, 0)
    lines = read_backward(path, nullcontext())
    if not size or not (last := next(lines, None)):
        return End(size, 0)
    start, line = last
    head = _head(line)
    if head.v > FORMAT_VERSION:
        return End(size, None)
    if head.id is not None:
        return End(_end_line(path, size), head.id)
    # A file that is no transcript at all must not be taken for a torn one and emptied.
    if before := next(lines, None):
        number = number_of(before[1])
    else:
        number = 0 if any(each.startswith(line[: len(each)]) for each in _LINE_STARTS) else None
    if number is None or b"\r" in line:  # with CR alone for line ends, a whole file looks like one line
        return End(size, None)
    os.truncate(path, start)
    return End(start, number, was_torn=True)


def _end_line(path: str, size: int) -> int:
    if _page_before(path, size, 1)[1] == b"\n":
        return size
    with open(path, "r+b", opener=open_private) as file:
        write_at(file.fileno(), b"\n", size)
    return size + 1
