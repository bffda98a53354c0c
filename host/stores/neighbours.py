"""The processes that share a SQLite database, which know of each other through a folder beside it.

A writer keeps a file there locked, so its claims end with its process. A listener reads a named pipe there,
so it costs nothing while it waits, and no signal reaches the disk.
"""

import contextlib
import errno
import os
import secrets
import threading
import time
from collections.abc import Callable, Sequence

import msgspec

from retinue.stores import disk, sql
from retinue.stores.base import Signal
from retinue.stores.forks import in_forked_child
from retinue.stores.layout import names_in
from retinue.stores.names import escape, unescape

_LOCK, _PIPE = ".lock", ".pipe"
_SECONDS_TO_LOCK = 60  # a newer file that is not locked may be about to be
_STOP = b"stop"
_decode = msgspec.json.Decoder(tuple[str, bytes]).decode


class Neighbours:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._name = ""
        self._lock: disk.FileLock | None = None
        self._pipe: tuple[str, int] | None = None  # its name and descriptor
        in_forked_child(self, Neighbours._forget_parent)

    def _forget_parent(self) -> None:
        if self._pipe:
            os.close(self._pipe[1])
        self._name, self._lock, self._pipe = "", None, None

    def own_name(self) -> str:
        if self._lock is None:
            disk.make_private_folder(self._folder)
            self._remove_dead_locks()
            name = secrets.token_hex(12)
            self._name, self._lock = name, disk.FileLock(f"{self._folder}/{name}{_LOCK}")
        return self._name

    def _remove_dead_locks(self) -> None:
        for path in (f"{self._folder}/{name}" for name in names_in(self._folder) if name.endswith(_LOCK)):
            with contextlib.suppress(FileNotFoundError):
                if os.path.getmtime(path) < time.time() - _SECONDS_TO_LOCK and not disk.is_locked(path):
                    os.unlink(path)

    def is_alive(self, claim: str) -> bool:
        name = claim.partition(".")[0]
        return name == self._name or disk.is_locked(f"{self._folder}/{name}{_LOCK}")

    def leave(self) -> None:
        if self._lock:
            self._lock.release()
            with contextlib.suppress(OSError):
                os.unlink(f"{self._folder}/{self._name}{_LOCK}")
        self._name, self._lock = "", None

    def signal(self, signals: Sequence[Signal]) -> None:
        # A full pipe may take only a part. The line end in front keeps that from spoiling the next signal.
        lines = b"".join(b"\n%b\n" % msgspec.json.encode((escape(id), data)) for id, data in signals)
        own = self._pipe and self._pipe[0]
        for name in names_in(self._folder):
            if name.endswith(_PIPE) and name != own:
                try:
                    pipe = os.open(f"{self._folder}/{name}", os.O_WRONLY | os.O_NONBLOCK)
                    try:
                        os.write(pipe, lines)
                    finally:
                        os.close(pipe)
                except OSError as error:
                    if error.errno == errno.ENXIO:  # its reader has died
                        disk.remove(f"{self._folder}/{name}")

    def listen(self, hear: sql.Hear) -> Callable[[], None]:
        disk.make_private_folder(self._folder)
        draft = f"{self._folder}/{secrets.token_hex(12)}"
        os.mkfifo(draft, 0o600)
        with contextlib.ExitStack() as unless_ready:
            unless_ready.callback(disk.remove, draft)
            reading = disk.open_private(draft, os.O_RDWR)  # as a writer too, it reads no end between signals
            unless_ready.callback(os.close, reading)
            threading.Thread(target=_read, args=(reading, hear), name="retinue-signals", daemon=True).start()
            unless_ready.pop_all()
        os.rename(draft, draft + _PIPE)
        self._pipe = os.path.basename(draft) + _PIPE, reading

        def stop() -> None:
            self._pipe = None
            with contextlib.suppress(OSError):
                os.unlink(draft + _PIPE)
            os.write(reading, b"\n%b\n" % _STOP)

        return stop


def _read(pipe: int, hear: sql.Hear) -> None:
    unfinished = b""
    while True:
        *lines, unfinished = (unfinished + os.read(pipe, 2**16)).split(b"\n")
        for line in lines:
            if line == _STOP:
                os.close(pipe)
                return
            with contextlib.suppress(msgspec.DecodeError):
                id, data = _decode(line)
                hear(unescape(id) or id, data)
