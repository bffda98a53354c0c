"""The journal that the first durable release kept for its files, which a crash may have left unfinished.

It is `TOP.writer`, beside the root's file, and was locked while its process lived. A batch was written there
as one frame, and then to its files. Frames count only in the round of the first one.
"""

import functools
import os
import struct
import zlib

import msgspec

from retinue.stores import disk
from retinue.stores.layout import FOLDER, LOCK

JOURNAL = ".writer"

_HEADER = struct.Struct("<?QQI")  # whether it counts, its round, and its body's length and checksum
# A file's suffix, an offset, and the bytes for it. With no offset they replace the file.
_Write = tuple[str, int | None, bytes]
# The file name of a tree's top, and its writes. A frame with none cancels that tree's earlier ones.
_decode = msgspec.msgpack.Decoder(tuple[bytes, list[_Write]]).decode


def complete(top: str) -> None:
    """Writes what the journal has for this tree. A file deleted or rewritten since is left alone."""
    if (journal := disk.read_whole(top + JOURNAL)) is None:
        return
    writes = _parse(journal).get(os.fsencode(os.path.basename(top)), []) if os.path.exists(top) else []
    changed: set[str] = set()
    for suffix, offset, data in writes:
        inside = not suffix or (suffix.startswith(f"{FOLDER}/") and "/../" not in suffix)
        if not inside or suffix in changed:
            continue
        if offset is None:
            disk.replace_whole(top + suffix, data, sync=False)
            continue
        with open(disk.create_private(top + suffix), "r+b", buffering=0) as file:
            found = os.pread(file.fileno(), len(data), offset)
            # After a power cut, blocks that were never written read as zeros. JSON has none.
            if file.seek(0, os.SEEK_END) < offset or not (data.startswith(found) or 0 in found):
                changed.add(suffix)
            elif found != data:
                disk.write_at(file.fileno(), data, offset)
    disk.sync_tree(top, {suffix for suffix, _, _ in writes})
    os.truncate(top + LOCK, 0)  # what an earlier writer noted there of the conversation's state
    disk.remove(top + JOURNAL)


@functools.lru_cache(maxsize=1)  # one crash leaves the same journal to thousands of conversations
def _parse(journal: bytes) -> dict[bytes, list[_Write]]:
    writes: dict[bytes, list[_Write]] = {}
    place, first_round = 0, None
    while place + _HEADER.size <= len(journal):
        counts, round, length, checksum = _HEADER.unpack_from(journal, place)
        first_round = first_round or round
        body = journal[place + _HEADER.size : place + _HEADER.size + length]
        if not body or round != first_round or zlib.crc32(body) != checksum:
            break
        place += _HEADER.size + length
        if counts:
            top, more = _decode(body)
            writes.setdefault(top, []).extend(more)
            if not more:
                del writes[top]
    return writes
