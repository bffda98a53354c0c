"""The work of `write_file` and `edit_file`."""

import hashlib
import os
import re
import threading
from bisect import bisect_left
from codecs import BOM_UTF8
from collections.abc import MutableMapping
from pathlib import Path

from retinue.stores.disk import replace_whole
from retinue.tools import ToolError
from retinue.workspace import limits, wording
from retinue.workspace.paths import Bounds, explained, open_text_file, require_regular

_UNREADABLE = "\ufffd".encode()
# For the whole process, since each agent may have a Workspace of its own on the same folder.
_LOCKS = tuple(threading.Lock() for _ in range(64))


def _lock_for(real: Path) -> threading.Lock:
    return _LOCKS[hash(str(real).casefold()) % len(_LOCKS)]


def digest_of(real: Path) -> str | None:
    """Gives a text that changes with the file's contents, or `None` where there are none to lose."""
    if not real.is_file() or not (status := real.stat()).st_size:
        return None
    if status.st_size > limits.EDITED_FILE_BYTES:  # reading one page of it must stay quick
        return f"{status.st_size}-{status.st_mtime_ns}"
    return _digest(real.read_bytes())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def write(bounds: Bounds, path: str, content: str, seen: MutableMapping[str, str]) -> str:
    """Writes a file. `seen` has the digests of the files as this agent knows them, and is updated."""
    real = bounds.for_writing(path)
    with explained(path), _lock_for(real):
        name, data = bounds.shown(str(real)), _in_the_manner_of(real, path, given := content.encode())
        if digest_of(real) not in (None, seen.get(name), _digest(data)):
            raise wording.refusal(wording.CHANGED_SINCE if name in seen else wording.NOT_SEEN, path)
        real.parent.mkdir(parents=True, exist_ok=True)
        _replace(real, path, data)
        seen[name] = digest_of(real) or ""
    return (wording.WROTE if data == given else wording.WROTE_AS_BEFORE).format(
        len(data), wording.named(path)
    )


def _in_the_manner_of(real: Path, path: str, data: bytes) -> bytes:
    """Keeps a text file's CRLF and byte order mark, since `read_file` shows neither.

    It shows a byte that is not UTF-8 as U+FFFD, so writing that back would lose the byte.
    """
    if not (data and real.is_file()):
        return data
    with real.open("rb") as file:
        old = file.read(limits.EDITED_FILE_BYTES)
    if b"\0" in old:
        return data
    if _UNREADABLE in data and old.decode(errors="replace").encode() != old:
        raise wording.refusal(wording.NOT_UTF8, path)
    if b"\r" not in data and _is_mostly_crlf(old):
        data = data.replace(b"\n", b"\r\n")
    return BOM_UTF8 + data.removeprefix(BOM_UTF8) if old.startswith(BOM_UTF8) else data


def _is_mostly_crlf(data: bytes) -> bool:
    return 2 * data.count(b"\r\n") >= data.count(b"\n") > 0


def edit(
    bounds: Bounds, path: str, old: str, new: str, replace_all: bool, seen: MutableMapping[str, str]
) -> str:
    real = bounds.for_writing(path)
    # In bytes, so that a byte order mark and whatever is not UTF-8 stay as they are.
    before, after = (text.replace("\r\n", "\n").encode() for text in (old, new))
    if not before:
        raise ToolError(wording.EMPTY_OLD_STRING)
    if before == after:
        raise ToolError(wording.SAME_STRINGS)
    with explained(path), _lock_for(real):
        with open_text_file(real, path) as file:
            if os.fstat(file.fileno()).st_size > limits.EDITED_FILE_BYTES:
                raise wording.refusal(wording.TOO_LARGE_TO_EDIT, path, limits.EDITED_FILE_BYTES >> 20)
            data = file.read()
        plain = data.replace(b"\r\n", b"\n")
        if (first := plain.find(before)) < 0:
            raise wording.refusal(wording.NO_SUCH_TEXT, path)
        count = plain.count(before)
        if not replace_all and plain.find(before, first + 1) >= 0:
            raise wording.refusal(wording.AMBIGUOUS_TEXT, path, max(count, 2))  # `count` misses overlaps
        _replace(real, path, edited := _substitute(data, plain, before, after))
        if seen.get(name := bounds.shown(str(real))) == _digest(data):
            seen[name] = _digest(edited)
    return wording.EDITED.format(count, "" if count == 1 else "s", wording.named(path))


def _substitute(data: bytes, plain: bytes, before: bytes, after: bytes) -> bytes:
    """Finds `before` in `plain`, which is `data` with LF endings, and replaces it in `data`."""
    if len(data) == len(plain):
        return data.replace(before, after)
    dropped = [match.start() - index for index, match in enumerate(re.finditer(b"\r\n", data))]
    mostly_crlf, after_crlf = _is_mostly_crlf(data), after.replace(b"\n", b"\r\n")
    result = bytearray()
    copied = searched = 0
    while (found := plain.find(before, searched)) >= 0:
        searched = found + len(before)
        start, end = (place + bisect_left(dropped, place) for place in (found, searched))
        crlf = end - start > len(before) if b"\n" in before else mostly_crlf
        result += data[copied:start] + (after_crlf if crlf else after)
        copied = end
    return bytes(result + data[copied:])


def _replace(real: Path, path: str, data: bytes) -> None:
    if os.path.lexists(real):
        require_regular(real.stat(), path)
    replace_whole(str(real), data, sync=True, private=False)
