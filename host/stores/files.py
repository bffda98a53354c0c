"""`FileStore`: conversations as files in a folder."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from retinue.stores import disk, layout
from retinue.stores.base import EVENTS, Batch, Claim, Stored, TranscriptError
from retinue.stores.file_claims import is_held, lock_tree, noted_unfinished
from retinue.stores.file_writer import FileWriter
from retinue.stores.log_files import read_backward, read_forward
from retinue.stores.names import escape, is_key, unescape


@contextlib.contextmanager
def _trying_to(verb: str, path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise disk.failure(verb, path, error) from error


class FileStore:
    """Conversation `ID` is `folder/ID.jsonl`. With `sync`, what is appended survives a power cut."""

    def __init__(self, folder: str | os.PathLike[str], *, sync: bool = False) -> None:
        self.folder = Path(folder).resolve()
        self._prefix = os.path.join(self.folder, "")
        self._sync = sync
        self._writer = FileWriter(sync=sync, one_file=isinstance(self, _OneFile))

    def __repr__(self) -> str:
        return f"FileStore({str(self.folder)!r})"

    @staticmethod
    def of_file(path: str | os.PathLike[str], *, sync: bool = False) -> tuple["FileStore", str]:
        """A store of the one conversation in a file of any name, and its id."""
        store = _OneFile(Path(path).resolve(), sync)
        return store, store.id

    def _path(self, conversation: str) -> str:
        return self._prefix + escape(conversation) + layout.TRANSCRIPT

    def _top(self, path: str) -> str:
        return path

    def _ids(self) -> list[str]:
        names = [name for name in layout.names_in(str(self.folder)) if name.endswith(layout.TRANSCRIPT)]
        return [id for name in names if (id := unescape(name.removesuffix(layout.TRANSCRIPT)))]

    def _check_spelling(self, conversation: str, path: str) -> None:
        """To macOS, names that differ only in letter case are one file."""
        if sys.platform == "darwin" and os.path.exists(path) and conversation not in self._ids():
            raise TranscriptError(f"{path} belongs to a conversation whose id is spelt differently")

    def claim(self, conversation: str, on_lost: Callable[[], None]) -> Claim:
        path = self._path(conversation)
        with _trying_to("open", path):
            self._check_spelling(conversation, path)
            return self._writer.claim(conversation, path, self._top(path))

    def append(self, batches: Sequence[Batch]) -> Sequence[TranscriptError | None]:
        return self._writer.append(batches)

    def read(self, conversation: str, log: str, after: int = 0) -> Iterator[bytes]:
        return read_forward(self._path(conversation) + layout.log_suffix(log), after, self._writer.quiet)

    def read_back(self, conversation: str, log: str) -> Iterator[bytes]:
        path = self._path(conversation) + layout.log_suffix(log)
        return (line for _, line in read_backward(path, self._writer.quiet))

    def logs(self, conversation: str) -> list[str]:
        path = self._path(conversation)
        with _trying_to("read", path):
            found = list(layout.descendants(path))
            for log in ("", EVENTS):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    if os.path.getsize(path + layout.log_suffix(log)):
                        found.append(log)
        return sorted(found)

    def blob(self, conversation: str, key: str) -> bytes | None:
        if not is_key(key):
            return None
        path, suffix = self._path(conversation), layout.blob_suffix(key)
        with _trying_to("read", path + suffix):
            if (data := disk.read_whole(path + suffix)) is not None:
                return data
            for log in layout.descendants(path):  # release 0.1 kept a child's results beside its own file
                if (data := disk.read_whole(path + layout.log_suffix(log) + suffix)) is not None:
                    return data
        return None

    def conversations(self, *, unfinished: bool = False) -> list[Stored]:
        ours = {claim.path: claim.unfinished for claim in self._writer.claims()}
        found = []
        with _trying_to("read", self.folder):
            for id in self._ids():
                path = self._path(id)
                if not os.path.isfile(path):
                    continue
                with contextlib.suppress(FileNotFoundError):  # deleted meanwhile
                    state = ours[path] if path in ours else self._noted(path)
                    if not (unfinished and state is False):
                        found.append(Stored(id, _updated(path), is_held(self._top(path)), state))
        return sorted(found, key=lambda stored: -stored.updated)

    def _noted(self, path: str) -> bool | None:
        return None if os.path.exists(path + layout.WRITER) else noted_unfinished(path)

    def delete(self, conversation: str) -> None:
        path = self._path(conversation)
        top = self._top(path)
        if not os.path.exists(path):
            return
        with _trying_to("delete", path):
            self._check_spelling(conversation, path)
            lock = lock_tree(top, path)
            try:
                # The root goes last, so that a deletion cut short is still listed and can be repeated.
                with contextlib.suppress(FileNotFoundError):
                    disk.patiently(shutil.rmtree, path + layout.FOLDER)
                disk.remove(path)
                disk.remove(path + layout.LOCK)
                if self._sync:
                    disk.sync_paths([str(self.folder)])
            finally:
                lock.release()

    def locate(self, conversation: str, log: str = "", blob: str | None = None) -> Path | None:
        suffix = layout.log_suffix(log) if blob is None else layout.blob_suffix(blob)
        return Path(self._path(conversation) + suffix)

    def close(self) -> None:
        with contextlib.ExitStack() as every_one:
            for claim in self._writer.claims():
                every_one.callback(claim.release)


def _updated(path: str) -> float:
    updated = os.path.getmtime(path)
    with contextlib.suppress(OSError):  # children may be at work while the root's own log is still
        updated = max(updated, os.path.getmtime(path + layout.log_suffix(EVENTS)))
    return updated


class _OneFile(FileStore):
    def __init__(self, file: Path, sync: bool) -> None:
        super().__init__(file.parent, sync=sync)
        self._file = file
        self.id = unescape(file.name.removesuffix(layout.TRANSCRIPT)) or file.name

    def _path(self, conversation: str) -> str:
        if conversation != self.id:
            raise TranscriptError(f"{self._file} holds only the conversation {self.id!r}")
        return str(self._file)

    def _top(self, path: str) -> str:
        return str(layout.top_of_tree(self._file))

    def _ids(self) -> list[str]:
        return [self.id]
