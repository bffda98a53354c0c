"""Where a session is: in a file, or under an id in a store."""

import contextlib
import itertools
import os
import secrets
import shlex
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from retinue.cli.streams import UsageError
from retinue.display.recorded import Recording
from retinue.display.stored import read_stored
from retinue.hosting.conversations.looking import status_of
from retinue.hosting.conversations.stored import StoredConversation
from retinue.protocol import Status
from retinue.protocol.records import Payload, SessionOpened
from retinue.stores import FileStore, Stored
from retinue.stores.base import EVERY, TranscriptError, unless_unreadable
from retinue.stores.names import escape, is_id
from retinue.stores.opening import open_store
from retinue.stores.session_files import SessionFiles
from retinue.stores.sql_store import SqlStore
from retinue.transcript.committer import Committer
from retinue.transcript.history import History
from retinue.transcript.reading import payloads, read_log
from retinue.transcript.roots import snapshot
from retinue.transcript.transcript import Transcript
from retinue.transcript.writer import Writer

_LIKELY_RECENT = 100  # sessions, which are searched before all are listed


def _usual_folder() -> Path:
    """Gives a folder in the user's home, so that no project's `git status` shows it."""
    return Path(os.path.expanduser("~/.retinue/sessions")).resolve()


@dataclass(frozen=True)
class Place:
    """This is one session. With `store_is_named`, the user gave `--store`, and must give it again."""

    logs: SqlStore | SessionFiles
    id: str
    store_is_named: bool = False

    @property
    def store(self) -> SqlStore | None:
        return self.logs if isinstance(self.logs, SqlStore) else None

    @property
    def file(self) -> Path | None:
        return self.logs.locate(self.id)

    @property
    def portable_path(self) -> Path | None:
        """Names it by a path if it could have been handed over, as a file or in a folder of its own."""
        if isinstance(self.logs, FileStore) and self.logs.folder != _usual_folder():
            return self.logs.folder / escape(self.id)
        return self.file

    @property
    def name(self) -> str:
        return str(self.file or self.id)

    @property
    def keywords(self) -> dict[str, Any]:
        """Gives the arguments by which `Host.conversation` opens it."""
        return {"id": self.id} if self.store else {"session": self.file}

    def command(self, verb: str) -> str:
        """Gives a command line for it, without a database's address, which may hold a password."""
        words = f"retinue {verb} {shlex.quote(self.name)}"
        if not self.store_is_named:
            return words
        address = shlex.quote(str(self.logs.folder)) if isinstance(self.logs, FileStore) else "ADDRESS"
        return f"{words} --store {address}"

    def find(self) -> Stored | None:
        if isinstance(self.logs, SqlStore):
            return self.logs.find(self.id)
        if not (file := self.logs.path).exists():
            return None
        if not file.is_file():
            raise UsageError(f"{file} is not a file")
        return Stored(self.id, file.stat().st_mtime, self.logs.is_held)

    def history(self) -> History:
        return snapshot(self.logs, self.id, with_children=False).history if self.find() else History()

    def tree(self) -> Transcript:
        """Reads the root and its unsettled descendants, with the mail entered."""
        return StoredConversation(self.id, None, self.logs, self.store).read()[1]

    def status(self) -> tuple[Status, History]:
        """Gives what `Chat.status()` would, and the history with its mail entered."""
        root = self.tree()
        return status_of(self.find(), root), root.history

    def recording(self, *, live: bool = False) -> Recording:
        """Reads its whole tree. `live` says that it has not stopped."""
        recording = read_stored(self.logs, self.id, live=live)
        if not recording.root.is_read:
            raise TranscriptError(f"{self.name} is empty")
        return recording

    def payloads(self) -> Iterator[Payload]:
        return (payload for _, payload in payloads(read_log(self.logs, self.id, "", self.name)))

    def begin(self, meta: Mapping[str, Any]) -> None:
        """Makes the transcript, if there is none. `meta` is stored only in a new one."""
        if isinstance(self.logs, FileStore) and self.logs.folder == _usual_folder():
            _make_usual_folder()
        if not (self.find() and any(self.logs.read_back(self.id, ""))):
            with contextlib.closing(Writer(Committer(self.logs), self.id)) as writer:
                Transcript(writer, "", meta).load()
                writer.flush()


class Places:
    """These are the sessions of `--store`, or else those in the usual folder and in files."""

    def __init__(self, address: str | None) -> None:
        self._named = address is not None
        self.store = FileStore(_usual_folder()) if address is None else open_store(address)

    def close(self) -> None:
        self.store.close()

    def of_id(self, id: str) -> Place:
        return Place(self.store, id, self._named)

    def newest_first(self, limit: int = EVERY) -> list[Stored]:
        return self.store.conversations(limit=limit)

    def named(self, session: str | None) -> Place:
        """Gives the session of that id or path, which need not exist. With no name, it is a new one."""
        if session is None:
            return self.of_id(f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
        if self._named:
            return self.of_id(session)
        place = Place(files := SessionFiles(session), files.id)
        # An upgrade leaves the old file in place, and to go on from there would repeat what was done since.
        if place.file and place.file.parent == _usual_folder() and self.store.find(place.id):
            return self.of_id(place.id)
        is_usual_id = is_id(session) and not place.find() and self.store.find(session)
        return self.of_id(session) if is_usual_id else place

    def existing(self, session: str) -> Place:
        if (place := self.named(session)).find():
            return place
        if self._named:
            raise UsageError(f"the store has no session {session!r}: `retinue sessions` lists them")
        raise UsageError(f"there is no transcript at {session}, and `retinue sessions` lists no such id")

    def latest(self, root: Path) -> Place:
        """Finds the last conversation that the command had in this project."""
        pages = map(self.newest_first, (_LIKELY_RECENT, EVERY))
        for stored in itertools.chain.from_iterable(pages):
            first = None
            with unless_unreadable():
                first = next(self.of_id(stored.id).payloads(), None)
            its_root = first.meta.get("root") if isinstance(first, SessionOpened) else None
            is_here = isinstance(its_root, str) and os.path.realpath(its_root) == os.path.realpath(root)
            if is_here and (place := self.of_id(stored.id)).history().length:
                return place
        raise UsageError(f"there is no session of {root.absolute()} to continue")


def _make_usual_folder() -> None:
    folder = _usual_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")  # for a home folder that is itself a repository
    except OSError as error:
        raise UsageError(
            f"cannot keep a transcript in {folder} ({error.strerror}): pass --session FILE"
        ) from None
