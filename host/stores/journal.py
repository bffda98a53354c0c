"""The redo journal, which makes a batch whole though it spans files.

A batch is written here first, as one frame, and then to its files. After a crash the next claim writes
the frames again. Frames count only in the round of the first one, so a new round just starts at the top.
"""

import contextlib
import os
import struct
import zlib
from collections.abc import Iterable, Sequence

import msgspec

from retinue.stores.disk import make_private_folder, open_private, remove, sync_file, sync_paths, write_at
from retinue.stores.layout import FOLDER

ROUND_BYTES = 2**22

_HEADER = struct.Struct("<?QQI")  # whether it counts, its round, and its body's length and checksum
_NO_FRAME = bytes(_HEADER.size)


class Write(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Bytes for the file named by the tree's top and `suffix`. With no `offset` they replace the file."""

    suffix: str
    offset: int | None
    data: bytes


class Frame(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """`top` is the file name of the tree's top. One with no `writes` cancels that tree's earlier frames."""

    top: bytes
    writes: list[Write]


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Frame).decode


class Journal:
    """Where the next frame goes. With `sync`, every change is on the disk when its method returns."""

    def __init__(self, sync: bool) -> None:
        self.size = 0
        self.tops: set[bytes] = set()
        self._sync = sync
        self._round = 1

    def add(self, file: int, frames: Sequence[Frame]) -> list[int]:
        """Gives each frame's place."""
        parts, places, end = [], [], self.size
        for frame in frames:
            body = _encode(frame)
            parts += [_HEADER.pack(True, self._round, len(body), zlib.crc32(body)), body]
            places.append(end)
            end += _HEADER.size + len(body)
            self.tops.add(frame.top)
        try:
            self._write(file, b"".join([*parts, _NO_FRAME]), self.size)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(file, self.size)
            raise
        self.size = end
        return places

    def cancel(self, file: int, place: int) -> None:
        self._write(file, b"\0", place)

    def start_round(self, file: int) -> None:
        self._write(file, _NO_FRAME, 0)
        if self.size > 2 * ROUND_BYTES:
            os.ftruncate(file, 0)
        self.size = 0
        self.tops.clear()
        self._round += 1

    def _write(self, file: int, data: bytes, place: int) -> None:
        write_at(file, data, place)
        if self._sync:
            sync_file(file)


def parse(journal: bytes) -> dict[bytes, list[Write]]:
    """What was to be written, for each tree."""
    writes: dict[bytes, list[Write]] = {}
    place, first_round = 0, None
    while place + _HEADER.size <= len(journal):
        counts, round, length, checksum = _HEADER.unpack_from(journal, place)
        first_round = first_round or round
        body = journal[place + _HEADER.size : place + _HEADER.size + length]
        if not body or round != first_round or zlib.crc32(body) != checksum:
            break
        place += _HEADER.size + length
        if counts:
            frame = _decode(body)
            writes.setdefault(frame.top, []).extend(frame.writes)
            if not frame.writes:
                del writes[frame.top]
    return writes


def carry_out(top: str, writes: Sequence[Write]) -> None:
    """All of them or, after an `OSError`, none."""
    sizes_before: list[tuple[str, int]] = []
    drafts = []
    try:
        for write in writes:
            path, flags = top + write.suffix, 0
            if write.offset is None:
                drafts.append(path)
                path, flags = _draft_of(path), os.O_TRUNC
            file = _create(path, flags)
            try:
                size = os.lseek(file, 0, os.SEEK_END)
                sizes_before.append((path, size))
                write_at(file, write.data, size)
            finally:
                os.close(file)
        for path in drafts:
            os.replace(_draft_of(path), path)
    except OSError:
        for path, size in sizes_before:
            with contextlib.suppress(OSError):
                if size or path == top:
                    os.truncate(path, size)
                else:
                    remove(path)
        raise


def _draft_of(path: str) -> str:
    folder, name = os.path.split(path)
    return f"{folder}/.{name}"


def _create(path: str, flags: int) -> int:
    flags |= os.O_RDWR | os.O_CREAT
    try:
        return open_private(path, flags)
    except FileNotFoundError:
        make_private_folder(os.path.dirname(path))
        return open_private(path, flags)


def redo(top: str, writes: Sequence[Write]) -> None:
    """A file that someone has deleted or rewritten since the crash is left as it is."""
    if not os.path.exists(top):
        return
    changed: set[str] = set()
    for write in writes:
        inside = not write.suffix or (write.suffix.startswith(f"{FOLDER}/") and "/../" not in write.suffix)
        if not inside or write.suffix in changed:
            continue
        if write.offset is None:
            carry_out(top, [write])
            continue
        file = _create(top + write.suffix, 0)
        try:
            found = os.pread(file, len(write.data), write.offset)
            # After a power cut, blocks that were never written read as zeros. JSON has none.
            if os.fstat(file).st_size < write.offset or not (write.data.startswith(found) or 0 in found):
                changed.add(write.suffix)
            elif found != write.data:
                write_at(file, write.data, write.offset)
        finally:
            os.close(file)
    sync_tree(top, {write.suffix for write in writes})


def sync_tree(top: str, suffixes: Iterable[str]) -> None:
    """The files, and the folders that lead to them."""
    paths = set()
    for suffix in suffixes:
        paths |= {top + suffix, os.path.dirname(top)}
        while suffix := suffix.rpartition("/")[0]:
            paths.add(top + suffix)
    sync_paths(sorted(paths, reverse=True))
