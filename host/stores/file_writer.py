"""The claims of one `FileStore`, and their writes."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence

from retinue.stores import disk, journal
from retinue.stores.base import Batch, TranscriptError
from retinue.stores.file_claims import FileClaim, leave_note, lock_tree, noted_unfinished
from retinue.stores.forks import in_forked_child
from retinue.stores.journal import Frame, Journal
from retinue.stores.layout import WRITER

_REMEMBERED_ENDS = 4096


class _Group:
    """The claims that share a journal. `lock` is on the journal if `shared`, or else on `TOP.lock`."""

    def __init__(self, lock: disk.FileLock, shared: bool, sync: bool) -> None:
        self.lock, self.shared = lock, shared
        self.journal = Journal(sync)
        self.claims: dict[FileClaim, None] = {}

    def any_link(self) -> str:
        return next(reversed(self.claims)).top + WRITER

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        if self.shared:
            yield self.lock.file
            return
        file = disk.open_private(self.any_link(), os.O_WRONLY)
        try:
            yield file
        finally:
            os.close(file)


class FileWriter:
    def __init__(self, *, sync: bool, one_file: bool) -> None:
        self._sync, self._one_file = sync, one_file
        self._groups: dict[FileClaim, _Group] = {}
        self._newest: _Group | None = None
        self._unsynced_folders: set[str] = set()
        self._lock = threading.Lock()
        self.quiet = threading.Lock()  # held while a batch is half written
        in_forked_child(self, FileWriter._forget_parent)

    def _forget_parent(self) -> None:
        for claim in self._groups:
            claim.held = False
        self._groups, self._newest = {}, None
        self._lock, self.quiet = threading.Lock(), threading.Lock()

    def claims(self) -> list[FileClaim]:
        with self._lock:
            return list(self._groups)

    def claim(self, conversation: str, path: str, top: str) -> FileClaim:
        disk.make_private_folder(os.path.dirname(path), sync=self._sync)
        claim = FileClaim(conversation, path, top, self.quiet, self._release)
        with contextlib.ExitStack() as afterwards:
            lock = lock_tree(top, path)
            afterwards.callback(lock.release)
            os.close(disk.open_private(path, os.O_RDONLY | os.O_CREAT))
            claim.unfinished = noted_unfinished(top) if path == top else None
            with self._lock:
                if self._one_file:
                    os.close(disk.open_private(top + WRITER, os.O_WRONLY | os.O_CREAT))
                    group = _Group(lock, False, self._sync)
                    afterwards.pop_all()
                else:
                    group = self._joined(claim) or _Group(disk.FileLock(top + WRITER), True, self._sync)
                group.claims[claim] = None
                self._groups[claim] = self._newest = group
                if self._sync:
                    self._unsynced_folders.add(os.path.dirname(top))
        return claim

    def _joined(self, claim: FileClaim) -> _Group | None:
        if not (group := self._newest) or not group.claims:
            return None
        if claim.name in group.journal.tops:
            # Frames of an earlier claim, since when anything may have happened.
            group.journal.add(group.lock.file, [Frame(claim.name, [])])
        try:
            os.link(group.any_link(), claim.top + WRITER)
        except OSError:  # a file system without hard links, or too many of them
            return None
        return group

    def _release(self, claim: FileClaim) -> None:
        with self._lock:
            if not claim.held:
                return
            claim.held = False
        try:
            journal.sync_tree(claim.top, claim.unsynced)
        except OSError as error:
            claim.held = True  # its journal is still needed
            raise disk.failure("write", claim.path, error) from error
        leave_note(claim.top, claim.unfinished if claim.path == claim.top else None)
        with self._lock:
            group = self._groups.pop(claim)
            del group.claims[claim]
            with contextlib.suppress(OSError):
                os.unlink(claim.top + WRITER)
            if not group.claims:
                group.lock.release()

    def append(self, batches: Sequence[Batch]) -> list[TranscriptError | None]:
        failures: list[TranscriptError | None] = [None] * len(batches)
        with self._lock:
            pending = list(enumerate(batches))
            while pending:  # a claim's second batch can be planned only when its first has succeeded
                pending = self._append_one_each(pending, failures)
        return failures

    def _append_one_each(
        self, batches: list[tuple[int, Batch]], failures: list[TranscriptError | None]
    ) -> list[tuple[int, Batch]]:
        plans: dict[_Group, dict[FileClaim, Frame]] = {}
        taken: dict[FileClaim, tuple[int, Batch]] = {}
        later = []
        failed: dict[FileClaim, TranscriptError] = {}
        for place, batch in batches:
            claim = batch.claim
            assert isinstance(claim, FileClaim)
            if claim in taken:
                later.append((place, batch))
                continue
            taken[claim] = place, batch
            try:
                claim.check_held()
                if (frame := claim.plan(batch)).writes:
                    plans.setdefault(self._groups[claim], {})[claim] = frame
            except TranscriptError as error:
                failed[claim] = error
        for group, frames in plans.items():
            failed |= self._write(group, frames)
        for claim, (place, batch) in taken.items():
            failures[place] = failed.get(claim)
            claim.forget_ends(0 if claim in failed else _REMEMBERED_ENDS)
            if claim not in failed and batch.unfinished is not None:
                claim.unfinished = batch.unfinished
        return later

    def _write(self, group: _Group, frames: dict[FileClaim, Frame]) -> dict[FileClaim, TranscriptError]:
        failed = {}
        try:
            with group.opened() as file:
                if self._sync:
                    self._prepare_to_sync(group, file)
                places = group.journal.add(file, list(frames.values()))
                for (claim, frame), place in zip(frames.items(), places, strict=True):
                    try:
                        with self.quiet:
                            journal.carry_out(claim.top, frame.writes)
                    except OSError as error:
                        failed[claim] = disk.failure("write", error.filename or claim.path, error)
                        with contextlib.suppress(OSError):
                            group.journal.cancel(file, place)
                    if self._sync:
                        claim.unsynced.update(write.suffix for write in frame.writes)
                if not self._sync:
                    with contextlib.suppress(OSError):
                        group.journal.start_round(file)
        except OSError as error:
            return {claim: disk.failure("write", claim.path, error) for claim in frames}
        return failed

    def _prepare_to_sync(self, group: _Group, file: int) -> None:
        disk.sync_paths(self._unsynced_folders)  # or a power cut could lose the links to the journal
        self._unsynced_folders.clear()
        if group.journal.size > journal.ROUND_BYTES:
            for claim in group.claims:
                journal.sync_tree(claim.top, claim.unsynced)
                claim.unsynced = set()
            group.journal.start_round(file)
