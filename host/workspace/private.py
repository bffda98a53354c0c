"""The files that no file tool may touch: transcripts, stores, and settings that grant permissions."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from retinue.system.shortage import if_possible

_BY_NAME = re.compile(r"/\.retinue/(?:sessions|trusted)/|/\.(?:retinue|claude)/settings(?:\.local)?\.json/")
_BESIDE_TRANSCRIPT = re.compile(r"\.(?:d|lock|writer)(?=/|\Z)", re.IGNORECASE)
_OF_SQLITE = (".db", ".db3", ".sqlite", ".sqlite3", "-shm")
_FIRST_RECORD = re.compile(rb'\{"v":\d+,"id":1,"ts":')


def with_companions(paths: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Gives each path, and those of the files that lie beside it if it is a transcript."""
    return [
        f"{os.path.realpath(path)}{suffix}" for path in paths for suffix in ("", ".d", ".lock", ".writer")
    ]


def lying_in(places: Iterable[str]) -> Callable[[Path], bool]:
    """Makes a test for being at or below any of them, in any letter case, which some file systems ignore."""
    prefixes = tuple(f"{place}/".lower() for place in places)
    return lambda path: f"{path}/".lower().startswith(prefixes)


def private_paths(*paths: str | os.PathLike[str]) -> Callable[[Path], bool]:
    """Makes the test for `Workspace(hidden=...)`. `paths` are hidden too, and need not exist yet."""
    is_given = lying_in(with_companions(paths))

    def is_private(path: Path) -> bool:
        name = os.fspath(path)
        if is_given(path) or _BY_NAME.search(f"{name}/".lower()):
            return True
        owners = (name[: suffix.start()] for suffix in _BESIDE_TRANSCRIPT.finditer(name))
        return _is_transcript(name) or any(map(_is_transcript, owners))

    return is_private


def _is_transcript(name: str) -> bool:
    """Tells a transcript by its first bytes, since it may have any name."""
    if not os.path.isfile(name):
        return False
    with if_possible():
        # Closing a file drops every lock that this process has on it, and SQLite relies on those.
        if name.endswith(_OF_SQLITE) and os.path.getsize(name) % 512 == 0:
            return False
        with open(os.open(name, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            return bool(_FIRST_RECORD.match(file.read(32)))
    return False
