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
from retinue.protocol.records import SessionOpened
from retinue.stores import FileStore, Store
from retinue.stores.base import TranscriptError
from retinue.stores.opening import open_store
from retinue.transcript.history import History
from retinue.transcript.reading import payloads, read_records
from retinue.transcript.transcript import Transcript, peek
from retinue.transcript.writer import Scribe, Writer


def usual_folder() -> Path:
    """Under the home folder, so that no project's `git status` shows it."""
    return Path(os.path.expanduser("~/.retinue/sessions")).resolve()


@dataclass(frozen=True)
class Place:
    """With `in_store`, the user named a store, and knows the session by its id."""

    store: Store
    id: str
    in_store: bool

    @property
    def file(self) -> Path | None:
        return self.store.locate(self.id)

    @property
    def name(self) -> str:
        return self.id if self.in_store else str(self.file)

    def command(self, verb: str) -> str:
        """A database's address may hold a password, so it is not repeated."""
        words = f"retinue {verb} {shlex.quote(self.name)}"
        if not self.in_store:
            return words
        return f"{words} --store {shlex.quote(str(self.file.parent)) if self.file else 'ADDRESS'}"

    def exists(self) -> bool:
        if self.file is None:
            return any(self.store.read_back(self.id, ""))
        if self.file.exists() and not self.file.is_file():
            raise UsageError(f"{self.file} is not a file")
        return self.file.exists()

    def unclaimed(self, meta: Mapping[str, Any] | None = None) -> Transcript:
        return Transcript(Writer(Scribe(self.store), self.id), "", meta)

    def history(self) -> History:
        return peek(Writer(Scribe(self.store), self.id)) if self.exists() else History()

    def meta(self) -> dict[str, Any]:
        first = itertools.islice(read_records(self.store.read(self.id, ""), self.name), 1)
        return next((each.meta for _, each in payloads(first) if isinstance(each, SessionOpened)), {})

    def begin(self, meta: Mapping[str, Any]) -> None:
        """Makes the transcript, if there is none. `meta` is stored only in a new one."""
        if self.file and self.file.parent == usual_folder():
            _make_usual_folder()
        if self.exists() and any(self.store.read_back(self.id, "")):
            return
        transcript = self.unclaimed(meta)
        assert transcript.writer is not None
        with contextlib.closing(transcript.writer) as writer:
            transcript.load()
            writer.flush()


class Places:
    """The sessions of `--store`, or else files, of which those in the usual folder also go by their ids."""

    def __init__(self, address: str | None) -> None:
        self._named = address is not None
        self.store = FileStore(usual_folder()) if address is None else open_store(address)

    def close(self) -> None:
        self.store.close()

    def of_id(self, id: str) -> Place:
        return Place(self.store, id, self._named)

    def named(self, session: str | None) -> Place:
        """It need not exist. With no name it is a new one."""
        if session is None:
            return self.of_id(f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
        return self.of_id(session) if self._named else Place(*FileStore.of_file(session), False)

    def existing(self, session: str) -> Place:
        if (place := self.named(session)).exists():
            return place
        if self._named:
            raise UsageError(f"the store has no session {session!r}: `retinue sessions` lists them")
        with contextlib.suppress(TranscriptError):  # a path need not be a possible id
            if (place := self.of_id(session)).exists():
                return place
        raise UsageError(f"there is no transcript at {session}")

    def latest(self, root: Path) -> Place:
        """The last conversation that the command had in this project."""
        for place in self._in_project(os.path.realpath(root)):
            if place.history().length:
                return place
        raise UsageError(f"there is no session of {root.absolute()} to continue")

    def _in_project(self, root: str) -> Iterator[Place]:
        for stored in self.store.conversations():
            with contextlib.suppress(TranscriptError):
                its_root = (place := self.of_id(stored.id)).meta().get("root")
                if isinstance(its_root, str) and os.path.realpath(its_root) == root:
                    yield place


def _make_usual_folder() -> None:
    folder = usual_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")  # for a home folder that is itself a repository
    except OSError as error:
        raise UsageError(
            f"cannot keep a transcript in {folder} ({error.strerror}): pass --session FILE"
        ) from None
