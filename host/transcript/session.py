"""`Session`: the one writer of a transcript."""

import contextlib
import json
import os
import re
import weakref
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any, Self

import msgspec
from loguru import logger

from retinue.protocol import Message
from retinue.protocol.records import (
    FORMAT_VERSION,
    HISTORY_TYPES,
    PAYLOADS,
    MessageAdded,
    Payload,
    Record,
    SessionOpened,
)
from retinue.system.world import current_world
from retinue.transcript.claim import Claim
from retinue.transcript.folders import folder_of, make_private_folder
from retinue.transcript.reading import TranscriptError, payloads, read_bytes, read_file, read_lines

_encode = msgspec.json.Encoder().encode


class Session:
    """An append-only transcript, made if it is not there. With no `path` it is kept in memory.

    `meta` is stored in a new transcript, and read back from an old one.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None = None, *, meta: Mapping[str, Any] | None = None
    ) -> None:
        self._open(None if path is None else Path(path).resolve(), meta, None)

    def _open(self, path: Path | None, meta: Mapping[str, Any] | None, claim: Claim | None) -> None:
        self.path = path
        self.meta: dict[str, Any] = dict(meta or {})
        self.warnings: list[str] = []
        self._lines: list[bytes] = []
        self._children: MutableMapping[str, Session] | None = None
        self._last_id = 0
        self._last_agent_number = 0
        self._has_history = False
        self._owns_claim = claim is None
        try:
            if path is not None:
                make_private_folder(path.parent)
            self._claim = claim or Claim(path)
            try:
                if path is not None and path.exists():
                    self._load(path)
                if path is not None and self._owns_claim:
                    # A child's file may outlive its parent's record of it. No new child may inherit it.
                    for file in folder_of(path).rglob("*.jsonl"):
                        self._note_agent(file.stem)
                self._is_new = not self._last_id
                if self._is_new:
                    self._write(SessionOpened(meta=self.meta))
            except BaseException:
                self.close()
                raise
        except OSError as error:
            raise TranscriptError(f"cannot open {path}: {error.strerror}") from error

    def _load(self, path: Path) -> None:
        contents = read_file(path)
        if contents.torn:
            self.warnings.append(f"The last line of {path} was cut short, and has been dropped.")
            logger.warning("{}", self.warnings[-1])
            os.truncate(path, contents.size)
        if not contents.ends_in_newline:
            self._append_line(b"\n")
        for record, payload in payloads(contents.records):
            if isinstance(payload, SessionOpened):
                self.meta = payload.meta
            self._note(record.type, payload)
        self._last_id = max((record.id for record in contents.records), default=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let another writer have it. Reading still works."""
        if self._owns_claim:
            self._claim.release()

    @staticmethod
    def read(path: str | os.PathLike[str]) -> list[Record]:
        """The records of a transcript, which may be in use."""
        return _whole_records(read_bytes(Path(path)), os.fspath(path))

    def records(self) -> list[Record]:
        with self._claim.writing:  # or a reader on another thread could see half of a line being written
            data = read_bytes(self.path) if self.path else b"".join(self._lines)
        return _whole_records(data, str(self.path or "the session"))

    def messages(self) -> list[Message]:
        """The conversation as stored."""
        return [
            payload.message for _, payload in payloads(self.records()) if isinstance(payload, MessageAdded)
        ]

    def child(self, agent_id: str, *, meta: Mapping[str, Any] | None = None) -> "Session":
        """A child's transcript, in the folder beside this one. It is closed with this one."""
        if self._children is None:
            self._children = weakref.WeakValueDictionary() if self.path else {}
        if (child := self._children.get(agent_id)) is None:
            name = re.sub(r"[^A-Za-z0-9_-]", "_", agent_id)[-100:]
            child = object.__new__(type(self))
            child._open(self.path and folder_of(self.path) / f"{name}.jsonl", meta, self._claim)
            self._children[agent_id] = child
        return child

    def append(self, type: str, payload: Any) -> None:
        """Add a record, from any thread. `payload` is anything that msgspec can write as JSON."""
        if isinstance(payload, MessageAdded) or not isinstance(payload, Payload):
            _check_readable(type, payload)
        with self._claim.writing:
            if not self._claim.held:
                raise TranscriptError(f"cannot write {self.path or 'the session'}: it has been closed")
            record = Record(FORMAT_VERSION, self._last_id + 1, round(current_world().now(), 6), type, payload)
            try:
                line = _encode(record)
            except UnicodeEncodeError:  # a lone surrogate, as from a file name that is not UTF-8
                line = json.dumps(msgspec.to_builtins(record), ensure_ascii=False).encode(errors="replace")
            self._append_line(self._claim.without_keys(line) + b"\n")
            self._last_id = record.id
        self._note(type, payload)

    def _write(self, payload: Payload) -> None:
        self.append(payload.TYPE, payload)

    def _note(self, type: str, payload: Any) -> None:
        if type in HISTORY_TYPES:
            self._has_history = True
        if isinstance(payload, Payload) and (agent_id := getattr(payload, "agent_id", None)):
            self._note_agent(agent_id)

    def _note_agent(self, agent_id: str) -> None:
        number = agent_id.rpartition("-")[2]
        if number.isdecimal():
            self._last_agent_number = max(self._last_agent_number, int(number))

    def _append_line(self, line: bytes) -> None:
        if self.path is None:
            self._lines.append(line)
            return
        # Opened for each line, so that a thousand children need no thousand open files.
        try:
            file = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            written = 0
            try:
                while written < len(line):
                    written += os.write(file, line[written:])
            except OSError:
                with contextlib.suppress(OSError):  # half a line would spoil the next one
                    os.ftruncate(file, os.fstat(file).st_size - written)
                raise
            finally:
                os.close(file)
        except OSError as error:
            raise TranscriptError(f"cannot write {self.path}: {error.strerror}") from error


def _whole_records(data: bytes, name: str) -> list[Record]:
    contents = read_lines(data, name)
    if contents.torn:
        logger.warning("The last line of {} is cut short, and is left out.", name)
    return contents.records


def _check_readable(type: str, payload: Any) -> None:
    """A record that could not be read back would make the whole transcript unreadable."""
    if not (isinstance(type, str) and type):
        raise ValueError(f"a record's type must be text, not {type!r}")
    if type in PAYLOADS:
        try:
            msgspec.convert(msgspec.to_builtins(payload), PAYLOADS[type], strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(
                f"{type!r} is one of Retinue's own record types, and this is none: {error}"
            ) from None
