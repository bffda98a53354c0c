"""One conversation as JSON Lines files, with one writer: the store behind `Session(path)`.

A batch's blobs are written first and then its lines, in their order, so a crash leaves a prefix of it.
"""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from retinue.stores import disk, layout, old_journal
from retinue.stores.base import EVENTS, Batch, Claim, ClaimLost, Glance, InUse, TranscriptError
from retinue.stores.forks import in_forked_child
from retinue.stores.log_files import End, mend_end, read_backward, read_forward
from retinue.stores.names import is_key, unescape

_REMEMBERED_ENDS = 4096


class SessionFiles:
    """A `base.Logs` in files. `path` is the root's log, and `id` the one conversation's."""

    def __init__(self, path: str | os.PathLike[str], *, sync: bool = True) -> None:
        self.path = Path(path).resolve()
        self.id = unescape(self.path.name.removesuffix(layout.TRANSCRIPT)) or self.path.name
        self._sync = sync
        self._claim: _Claim | None = None
        self._quiet = threading.RLock()  # held while a batch is half written
        in_forked_child(self, SessionFiles._forget_parent)

    def _forget_parent(self) -> None:
        if self._claim:
            self._claim.held = False
        self._claim, self._quiet = None, threading.RLock()

    def _root(self, conversation: str) -> str:
        if conversation != self.id:
            raise TranscriptError(f"{self.path} holds only the conversation {self.id!r}")
        return str(self.path)

    @property
    def is_held(self) -> bool:
        """Whether it has a writer, in any process."""
        top = str(layout.top_of_tree(self.path))
        with disk.trying_to("read", top):
            return disk.is_locked(top + layout.LOCK) or disk.is_locked(top + old_journal.JOURNAL)

    def claim(
        self, conversation: str, on_lost: Callable[[], None], owner: str | None = None, *, make: bool = True
    ) -> Claim:
        root, top = self._root(conversation), str(layout.top_of_tree(self.path))
        with disk.trying_to("open", root), contextlib.ExitStack() as unless_taken:
            disk.make_private_folder(os.path.dirname(root), sync=self._sync)
            try:
                lock = disk.FileLock(top + layout.LOCK)
                unless_taken.callback(lock.release)
                if disk.is_locked(top + old_journal.JOURNAL):
                    raise BlockingIOError
            except BlockingIOError:
                raise InUse(f"{root} is in use: another process or Session is writing to it") from None
            old_journal.complete(top)
            os.close(disk.open_private(root, os.O_RDONLY | os.O_CREAT))
            unless_taken.pop_all()
        self._claim = _Claim(conversation, root, lock, self._quiet, self._sync)
        return self._claim

    def append(self, batches: Sequence[Batch]) -> Sequence[TranscriptError | None]:
        failures: list[TranscriptError | None] = []
        for batch in batches:
            assert isinstance(batch.claim, _Claim)
            try:
                batch.claim.write(batch)
                failures.append(None)
            except TranscriptError as error:
                failures.append(error)
        return failures

    def read(self, conversation: str, log: str, after: int = 0) -> Iterator[bytes]:
        return read_forward(self._root(conversation) + layout.log_suffix(log), after, self._quiet)

    def read_back(self, conversation: str, log: str) -> Iterator[bytes]:
        path = self._root(conversation) + layout.log_suffix(log)
        return (line for _, line in read_backward(path, self._quiet))

    def glance(self, conversation: str) -> Glance:
        return Glance()

    def logs(self, conversation: str) -> list[str]:
        root, found = self._root(conversation), []
        with disk.trying_to("read", root):
            for log in ("", EVENTS, *layout.descendants(root)):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    if os.path.getsize(root + layout.log_suffix(log)):
                        found.append(log)
        return sorted(found)

    def blob(self, conversation: str, key: str) -> bytes | None:
        if not is_key(key):
            return None
        root, suffix = self._root(conversation), layout.blob_suffix(key)
        with disk.trying_to("read", root + suffix):
            # Release 0.1 kept a child's results beside its own file.
            for log in itertools.chain([""], layout.descendants(root)):
                if (data := disk.read_whole(root + layout.log_suffix(log) + suffix)) is not None:
                    return data
        return None

    def blob_keys(self, conversation: str) -> list[str]:
        root = self._root(conversation)
        with disk.trying_to("read", root):
            folders = [
                root + layout.log_suffix(log) + layout.BLOBS for log in ("", *layout.descendants(root))
            ]
            return sorted({key for folder in folders for key in layout.names_in(folder) if is_key(key)})

    def locate(self, conversation: str, log: str = "", blob: str | None = None) -> Path | None:
        suffix = layout.log_suffix(log) if blob is None else layout.blob_suffix(blob)
        return Path(self._root(conversation) + suffix)

    def close(self) -> None:
        if self._claim:
            self._claim.release()


class _Claim:
    """The lock on a session's files, through which its one writer adds to them."""

    owner = None

    def __init__(
        self, conversation: str, root: str, lock: disk.FileLock, quiet: "threading.RLock", sync: bool
    ) -> None:
        self.conversation, self.held = conversation, True
        self._root, self._lock, self._quiet, self._sync = root, lock, quiet, sync
        self._ends: dict[str, End] = {}

    def release(self) -> bool:
        if self.held:
            with self._quiet:
                self.held = False
                self._lock.release()
        return False

    def _check_held(self) -> None:
        if not self.held:
            raise ClaimLost(f"cannot write {self._root}: it has been closed")

    def mend(self, log: str) -> str | None:
        self._check_held()
        path = self._root + layout.log_suffix(log)
        with self._quiet, disk.trying_to("open", path):
            end = mend_end(path)
        return f"The last line of {path} was cut short, and has been dropped." if end.was_torn else None

    def write(self, batch: Batch) -> None:
        self._check_held()  # a forked child may have inherited the lock in a locked state
        with self._quiet, disk.trying_to("write", self._root), contextlib.ExitStack() as opened:
            self._check_held()
            blobs = {layout.blob_suffix(key): data for key, data in batch.blobs.items()}
            before = {log: self._end(log) for log in {line.log for line in batch.lines}}
            writes, after = self._plan(batch, before)
            try:
                for suffix, data in blobs.items():
                    disk.replace_whole(self._root + suffix, data, sync=self._sync)
                for path, offset, data in writes:
                    file = disk.create_private(path)
                    opened.callback(os.close, file)
                    if os.fstat(file).st_size != offset:
                        raise ClaimLost(f"cannot write {path}: something else has changed it")
                    disk.write_at(file, data, offset)
                    opened.close()
                if self._sync:
                    new = [layout.log_suffix(log) for log, end in before.items() if not end.size]
                    disk.sync_tree(self._root, [*blobs, *new])
                    disk.sync_paths(self._path(log) for log, end in before.items() if end.size)
            except OSError:
                self._undo(before)
                raise
            if len(self._ends) > _REMEMBERED_ENDS:
                self._ends.clear()
            self._ends |= after

    def _path(self, log: str) -> str:
        return self._root + layout.log_suffix(log)

    def _end(self, log: str) -> End:
        return self._ends.get(log) or mend_end(self._path(log))

    def _plan(
        self, batch: Batch, before: dict[str, End]
    ) -> tuple[list[tuple[str, int, bytes]], dict[str, End]]:
        """Works out what to write to which file at which offset, and where each log will then end."""
        writes, ends = [], dict(before)
        for log, lines in itertools.groupby(batch.lines, lambda line: line.log):
            size, last = ends[log].size, ends[log].number
            if last is None:
                raise TranscriptError(f"cannot write {self._path(log)}: it is not a transcript")
            new = [line for line in lines if line.number > last]
            if any(line.number != number for number, line in enumerate(new, last + 1)):
                raise ClaimLost(f"cannot write {self._path(log)}: lines that this write follows are missing")
            if new:
                data = b"".join(line.data + b"\n" for line in new)
                writes.append((self._path(log), size, data))
                ends[log] = End(size + len(data), new[-1].number)
        return writes, ends

    def _undo(self, before: dict[str, End]) -> None:
        for log, end in before.items():
            self._ends.pop(log, None)
            with contextlib.suppress(OSError):
                if end.size or not log:
                    os.truncate(self._path(log), end.size)
                else:
                    os.unlink(self._path(log))
