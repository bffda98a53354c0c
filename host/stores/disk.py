"""Private files, and their locks."""

import contextlib
import errno
import fcntl
import os
import secrets
import stat
import time
import weakref
from collections.abc import Iterable, Iterator

from retinue.stores.base import StoreUnreachable, TranscriptError
from retinue.stores.forks import in_forked_child
from retinue.system.shortage import SHORTAGES, patiently

_LOOK_SECONDS = 0.01


def failure(verb: str, path: object, error: OSError) -> TranscriptError:
    kind = StoreUnreachable if error.errno in SHORTAGES else TranscriptError
    return kind(f"cannot {verb} {path}: {error.strerror}")


@contextlib.contextmanager
def trying_to(verb: str, path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise failure(verb, path, error) from error


def open_private(path: str, flags: int) -> int:
    return patiently(os.open, path, flags, 0o600)


def create_private(path: str, flags: int = 0) -> int:
    """Opens a file for writing, and makes it and its folders if need be."""
    flags |= os.O_RDWR | os.O_CREAT
    try:
        return open_private(path, flags)
    except FileNotFoundError:
        make_private_folder(os.path.dirname(path))
        return open_private(path, flags)


def replace_whole(path: str, data: bytes, *, sync: bool, private: bool = True) -> None:
    """Writes all of a file or none of it. One that is not `private` keeps its owner and its mode."""
    old = None if private or not os.path.exists(path) else os.stat(path)
    if old and not os.access(path, os.W_OK):  # a rename would get around the file's mode
        raise PermissionError(errno.EACCES, "The file is read-only", path)
    draft = f"{os.path.dirname(path)}/.retinue-{secrets.token_hex(8)}.tmp"
    try:
        with open(create_private(draft, os.O_EXCL) if private or old else draft, "xb", buffering=0) as file:
            write_at(file.fileno(), data, 0)
            if old:
                with contextlib.suppress(PermissionError):
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            if sync:
                sync_file(file.fileno())
        os.replace(draft, path)
    finally:
        remove(draft)


def read_whole(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0, opener=open_private) as file:
            return file.readall()
    except (FileNotFoundError, NotADirectoryError):
        return None


def write_at(file: int, data: bytes, offset: int) -> None:
    written = os.pwrite(file, data, offset)
    while written < len(data):
        written += os.pwrite(file, memoryview(data)[written:], offset + written)


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except FileNotFoundError:
        return


def make_private_folder(folder: str, *, sync: bool = False) -> None:
    """Makes each missing folder private. `os.makedirs` would give the mode to the last only."""
    if not os.path.isdir(folder):
        make_private_folder(os.path.dirname(folder), sync=sync)
        try:
            os.mkdir(folder, 0o700)
        except FileExistsError:
            if not os.path.isdir(folder):
                raise
        if sync:
            sync_paths([os.path.dirname(folder)])


def sync_file(file: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync leaves the data in the drive's cache
        fcntl.fcntl(file, fcntl.F_FULLFSYNC)
    else:
        os.fsync(file)


def sync_paths(paths: Iterable[str]) -> None:
    for path in paths:
        try:
            file = open_private(path, os.O_RDONLY)
        except FileNotFoundError:
            continue
        try:
            sync_file(file)
        finally:
            os.close(file)


def sync_tree(top: str, suffixes: Iterable[str]) -> None:
    """Syncs the files whose names are `top` and a suffix, and the folders that lead to them."""
    paths = set()
    for suffix in suffixes:
        paths |= {top + suffix, os.path.dirname(top)}
        while suffix := suffix.rpartition("/")[0]:
            paths.add(top + suffix)
    sync_paths(sorted(paths, reverse=True))


def is_locked(path: str) -> bool:
    """Whether someone holds the file's lock. Looking leaves no file behind."""
    try:
        file = open_private(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_UN)
    except BlockingIOError:
        return True
    finally:
        os.close(file)
    return False


@contextlib.contextmanager
def turn_at(folder: str) -> Iterator[None]:
    """Waits until no other thread or process has its turn at the folder."""
    file = open_private(folder, os.O_RDONLY)
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)
        os.close(file)


class FileLock:
    """Takes an exclusive `flock`, which ends with its process, or raises `BlockingIOError`."""

    def __init__(self, path: str) -> None:
        for _ in range(100):
            self.file = open_private(path, os.O_RDWR | os.O_CREAT)
            self._close = weakref.finalize(self, os.close, self.file)
            self._close.atexit = False
            try:
                fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(self.file).st_nlink:  # or its last holder has just deleted it
                    in_forked_child(self, FileLock._forget_parent)
                    return
            except BlockingIOError:
                if is_locked(path):
                    self._close()
                    raise
            self._close()
            time.sleep(_LOOK_SECONDS)  # someone was only looking
        raise BlockingIOError

    def release(self) -> None:
        if self._close.alive:
            fcntl.flock(self.file, fcntl.LOCK_UN)  # a child between fork and exec has the file open too
            self._close()

    def _forget_parent(self) -> None:
        self._close()
