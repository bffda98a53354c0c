"""Where a host's transcripts come from: its store, a file, a `Session`, or a temporary folder."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from retinue.stores.base import Store, TranscriptError
from retinue.stores.files import FileStore
from retinue.stores.names import escape
from retinue.system.future import Future, resolved
from retinue.system.handle import core_of
from retinue.system.scratch import scratch_folder
from retinue.system.threads import thread_future
from retinue.system.world import current_world
from retinue.transcript.session import Session
from retinue.transcript.transcript import Transcript, in_file, peek
from retinue.transcript.writer import Scribe, Writer

SessionLike = Session | str | os.PathLike[str]
# Bytes. A larger file is read off the event loop, and its faults come with the first use.
_READ_AT_ONCE = 1 << 20


class Taken(NamedTuple):
    id: str
    transcript: Transcript
    durable: bool
    release: Callable[[], Future[None]]


class Shelf:
    """Used on the host's loop. A conversation in a store is claimed when it is first read, off the loop."""

    def __init__(self, store: Store | None) -> None:
        self.store = store
        self._scribe = Scribe(store) if store else None
        self._remove_scratch: Callable[[], object] | None = None

    def take(self, id: str | None, after: Future[None] | None) -> Taken:
        """`after` resolves when its last holder here has let go of it."""
        if self._scribe is None:
            folder, self._remove_scratch = scratch_folder(self)
            self._scribe = Scribe(FileStore(folder))
        is_throwaway = id is None and self.store is None
        id = current_world().new_id("chat") if id is None else id
        escape(id)
        writer = Writer(self._scribe, id)

        def close() -> None:
            writer.close()
            if is_throwaway and writer.claim:
                writer.store.delete(writer.conversation)

        return Taken(
            id, Transcript(writer, after=after), not is_throwaway, lambda: thread_future(close, "store")
        )

    @staticmethod
    def take_session(session: SessionLike) -> Taken:
        """A `Session` is the application's to close."""
        transcript = core_of(session) if isinstance(session, Session) else in_file(Path(session).resolve())
        writer, path = transcript.writer, transcript.path
        assert writer is not None

        def release() -> Future[None]:
            if not isinstance(session, Session):
                writer.close()
            return resolved(None)

        try:
            writer.take_claim()
            if path and not transcript.loaded and path.stat().st_size < _READ_AT_ONCE:
                transcript.load()
                writer.flush()
        except BaseException:
            release()
            raise
        return Taken(writer.conversation, transcript, path is not None, release)

    def unfinished(self, if_held: Callable[[str], bool] = lambda id: True) -> list[str]:
        """It blocks. One that has a writer is listed only `if_held`."""
        found = []
        for stored in self.store.conversations(unfinished=True) if self.store and self._scribe else ():
            try:
                if (not stored.held or if_held(stored.id)) and (stored.unfinished or self._peek(stored.id)):
                    found.append(stored.id)
            except TranscriptError as error:
                logger.error("The conversation {} is passed over: {}", stored.id, error)
        return found

    def _peek(self, id: str) -> bool:
        assert self._scribe is not None
        return peek(Writer(self._scribe, id)).unfinished

    def close(self) -> None:
        if self._remove_scratch and self._scribe:
            with contextlib.suppress(TranscriptError):
                self._scribe.store.close()
            self._remove_scratch()
