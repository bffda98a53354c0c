"""Who writes which tree of files.

`TOP.lock` is locked by whoever is claiming or deleting the tree. A claim is `TOP.writer`, a hard link to
the claimant's journal. The claimant keeps one lock on that journal, however many links it has, so its
claims cost one descriptor and end with its process. A link to an unlocked journal was left by a crash.

Release 0.1 knows only `TOP.lock`, so the claim on a single file keeps that locked instead.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable

from retinue.stores import disk, journal
from retinue.stores.base import Batch, ClaimLost, InUse, TranscriptError
from retinue.stores.journal import Frame, Write
from retinue.stores.layout import LOCK, WRITER, blob_suffix, log_suffix
from retinue.stores.log_files import End, mend_end

_STATES = {True: b"unfinished", False: b"finished"}


def is_held(top: str) -> bool:
    return disk.is_locked(top + WRITER) or disk.is_locked(top + LOCK)


def noted_unfinished(top: str) -> bool | None:
    """What the last writer noted on release, unless the transcript has changed since."""
    note = disk.read_whole(top + LOCK)
    return next((state for state in (True, False) if note and note == _note(top, state)), None)


def leave_note(top: str, unfinished: bool | None) -> None:
    """It only saves reading the transcript, so failing to write it is no error."""
    with contextlib.suppress(OSError):
        if unfinished is None:
            os.truncate(top + LOCK, 0)
            return
        with open(top + LOCK, "r+b", buffering=0, opener=disk.open_private) as file:
            file.write(_note(top, unfinished))


def _note(top: str, unfinished: bool) -> bytes:
    return b"%-10b %20d\n" % (_STATES[unfinished], os.stat(top).st_size)


def lock_tree(top: str, path: str) -> disk.FileLock:
    """Keeps other claimants out, and completes what a crashed one had begun."""
    with contextlib.suppress(BlockingIOError), contextlib.ExitStack() as unless_taken:
        lock = disk.FileLock(top + LOCK)
        unless_taken.callback(lock.release)
        if not disk.is_locked(top + WRITER):
            if (left := disk.read_whole(top + WRITER)) is not None:
                journal.redo(top, _parsed(left).get(os.fsencode(os.path.basename(top)), []))
                os.ftruncate(lock.file, 0)
                disk.remove(top + WRITER)
            unless_taken.pop_all()
            return lock
    raise InUse(f"{path} is in use: another process or Session is writing to it")


# One crash leaves the same journal to thousands of conversations.
_parsed = functools.lru_cache(maxsize=1)(journal.parse)


class FileClaim:
    """`path` is the conversation's root log, which is `top` unless it is a descendant's."""

    def __init__(
        self,
        conversation: str,
        path: str,
        top: str,
        quiet: "threading.Lock",
        release: Callable[["FileClaim"], None],
    ):
        self.conversation, self.path, self.top = conversation, path, top
        self.name = os.fsencode(os.path.basename(top))
        self.held = True
        self.unfinished: bool | None = None
        self.unsynced: set[str] = set()
        self._quiet, self._release = quiet, release
        self._below_top = path.removeprefix(top)
        self._ends: dict[str, tuple[str, int, int]] = {}  # a log's suffix, size and last number

    def release(self) -> None:
        self._release(self)

    def check_held(self) -> None:
        if not self.held:
            raise ClaimLost(f"cannot write {self.path}: it has been closed")

    def mend(self, log: str) -> str | None:
        self.check_held()
        with self._quiet:  # or a line that is being written would be taken for a torn one
            end = self._mend(log)
        if end.was_torn:
            return f"The last line of {self.path}{log_suffix(log)} was cut short, and has been dropped."
        return None

    def _mend(self, log: str) -> End:
        suffix = self._below_top + log_suffix(log)
        try:
            end = mend_end(self.top + suffix)
        except OSError as error:
            raise disk.failure("open", self.top + suffix, error) from error
        if end.number is not None:
            self._ends.setdefault(log, (suffix, end.size, end.number))
        return end

    def plan(self, batch: Batch) -> Frame:
        """Takes it that the frame will be written. If it is not, `forget_ends` must follow."""
        blobs = [Write(self._below_top + blob_suffix(key), None, data) for key, data in batch.blobs.items()]
        by_log: dict[str, list[tuple[int, bytes]]] = {}
        for line in batch.lines:
            by_log.setdefault(line.log, []).append((line.number, line.data))
        writes = []
        for log, lines in by_log.items():
            if log not in self._ends and self._mend(log).number is None:
                raise TranscriptError(f"cannot write {self.path}{log_suffix(log)}: it is not a transcript")
            suffix, size, last = self._ends[log]
            if new := [data for number, data in lines if number > last]:
                data = b"\n".join([*new, b""])
                writes.append(Write(suffix, size, data))
                self._ends[log] = (suffix, size + len(data), lines[-1][0])
        return Frame(self.name, blobs + writes)

    def forget_ends(self, beyond: int = 0) -> None:
        if len(self._ends) > beyond:
            self._ends.clear()
