"""`Session`: the one writer of a transcript."""

import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import msgspec

from retinue.protocol import Message
from retinue.protocol.records import PAYLOADS, MessageAdded, Payload, Record
from retinue.stores.base import TranscriptError
from retinue.stores.sqlite import in_memory
from retinue.system.handle import Handle, handle_on
from retinue.transcript.committer import Committer
from retinue.transcript.reading import payloads, read_file
from retinue.transcript.roots import in_file
from retinue.transcript.transcript import Transcript
from retinue.transcript.writer import Writer


class Session(Handle[Transcript]):
    """This is an append-only transcript, made if it is not there. With no `path` it is kept in memory.

    `meta` is stored in a new transcript, and read back from an old one.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None = None, *, meta: Mapping[str, Any] | None = None
    ) -> None:
        self._core = (
            Transcript(Writer(Committer(in_memory()), "session"), "", meta)
            if path is None
            else in_file(Path(path).resolve(), meta)
        )
        self._core.handle = weakref.ref(self)
        try:
            self._loaded().flush()
        except BaseException:
            self.close()
            raise

    def _loaded(self) -> Writer:
        self._core.load()
        assert self._core.writer is not None
        return self._core.writer

    @property
    def path(self) -> Path | None:
        return self._core.path

    @property
    def meta(self) -> dict[str, Any]:
        self._loaded()
        return self._core.history.meta

    @property
    def warnings(self) -> list[str]:
        """These say what opening had to repair."""
        self._loaded()
        return list(self._core.warnings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let another writer have it. Reading still works."""
        if self._core.writer and not self._core.log:
            self._core.writer.close()

    @staticmethod
    def read(path: str | os.PathLike[str]) -> list[Record]:
        """Read the records of a transcript, which may be in use."""
        return read_file(Path(path))

    def records(self) -> list[Record]:
        return list(self._core.records())

    def messages(self) -> list[Message]:
        """Give the conversation as it is stored, before any shortening."""
        return [each.message for _, each in payloads(self._core.records()) if isinstance(each, MessageAdded)]

    def child(self, agent_id: str, *, meta: Mapping[str, Any] | None = None) -> "Session":
        """Open a child's transcript, in the folder beside this one. It is closed with this one."""
        self._require_open()
        child = self._core.child(agent_id, meta)
        name = agent_id.encode(errors="backslashreplace").decode()  # a lone surrogate cannot be stored
        child.history.name = child.history.name or name
        child.load()
        if child.history.name not in ("", name):
            raise TranscriptError(
                f"{agent_id!r} would share {child.name} with {child.history.name!r}. "
                "Give the two names that differ in their last 100 ASCII letters or digits."
            )
        return handle_on(child, type(self))

    def append(self, type: str, payload: Any) -> None:
        """Add a record, from any thread. `payload` is anything that msgspec can write as JSON."""
        if not (isinstance(type, str) and type):
            raise ValueError(f"a record's type must be text, not {type!r}")
        self._require_open()
        writer = self._loaded()
        with writer.lock:
            if type in PAYLOADS:
                self._core.record(_as_our_own(type, payload))
            else:
                self._core.write(type, payload)
        writer.flush()

    def _require_open(self) -> None:
        if self._core.writer and self._core.writer.closed:
            raise TranscriptError(f"cannot write {self.path or 'the session'}: it has been closed")


def _as_our_own(type: str, payload: Any) -> Payload:
    """Checks a payload, since a record that could not be read back would spoil the whole transcript."""
    try:
        return msgspec.convert(msgspec.to_builtins(payload), PAYLOADS[type], strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(
            f"{type!r} is one of Retinue's own record types, and this is none: {error}"
        ) from None
