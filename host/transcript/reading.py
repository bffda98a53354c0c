"""A transcript's lines as records, and records as lines."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from loguru import logger

from retinue.protocol.records import FORMAT_VERSION, PAYLOADS, Payload, Record
from retinue.stores.base import EVENTS, Logs
from retinue.stores.base import TranscriptError as TranscriptError
from retinue.stores.session_files import SessionFiles
from retinue.transcript.attachments import MARK, put_bytes_back
from retinue.transcript.upgrade import Upgrade

_LINE_START = b'{"v":'
CURRENT_LINE = b'{"v":%d,' % FORMAT_VERSION
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Record).decode


class _Versioned(msgspec.Struct):
    v: int


def encode(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:  # a lone surrogate, as from a file name that is not UTF-8
        plain = msgspec.to_builtins(value)
        return json.dumps(plain, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


Blob = Callable[[str], bytes | None]


def read_log(
    store: Logs, conversation: str, log: str, name: str, on_torn: Callable[[], object] | None = None
) -> Iterator[Record]:
    """Reads the records of one log in a store. It blocks."""
    blob = functools.cache(functools.partial(store.blob, conversation))
    return read_records(store.read(conversation, log), name, on_torn, blob=blob)


def read_records(
    lines: Iterable[bytes],
    name: str,
    on_torn: Callable[[], object] | None = None,
    after: int | None = None,
    blob: Blob | None = None,
) -> Iterator[Record]:
    """Decodes lines, except a last one that was cut short. With `after`, ids must count on from that.

    `blob` gives the bytes of attachments, without which a record that has one cannot be typed.
    """
    fault, upgrade = None, Upgrade()
    for number, line in enumerate(lines, (after or 0) + 1):
        if fault:
            raise fault
        try:
            if not line.startswith(CURRENT_LINE):
                _refuse_newer(line, name)
            record = _decode(line)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            fault = TranscriptError(f"{name}, line {number}, is not a transcript record: {error}")
            if number == 1 and not _LINE_START.startswith(line[: len(_LINE_START)]):
                raise fault from None
            continue
        if after is not None and record.id > number:
            raise TranscriptError(f"{name} has lost its line {number}: the next one is {record.id}")
        if blob and MARK in line:
            put_bytes_back(record, blob)
        if record.v == FORMAT_VERSION:
            yield record
        else:
            yield from upgrade.of(record)
    if fault:
        logger.warning("The last line of {} is cut short, and is left out.", name)
        if on_torn:
            on_torn()


def _refuse_newer(line: bytes, name: str) -> None:
    if (version := msgspec.json.decode(line, type=_Versioned).v) > FORMAT_VERSION:
        raise TranscriptError(
            f"{name} has format version {version}, and this Retinue reads up to "
            f"version {FORMAT_VERSION}: upgrade it"
        )


def read_file(path: Path) -> list[Record]:
    if not path.is_file():
        why = "Is a directory" if path.is_dir() else "No such file or directory"
        raise TranscriptError(f"cannot read {path}: {why}")
    files = SessionFiles(path)
    return list(read_log(files, files.id, "", str(path)))


def last_number(newest_first: Iterator[bytes], conversation: str) -> int:
    """Gives the number of a conversation's last event. It blocks, and raises if that is spoilt."""
    line = next(newest_first, None)
    try:
        return _decode(line).id if line else 0
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise TranscriptError(
            f"the last line of the log {EVENTS!r} of {conversation!r} is spoilt: {error}"
        ) from None


def payloads(records: Iterable[Record]) -> Iterator[tuple[Record, Payload]]:
    """Gives the records of the types that this release knows, each with its typed payload."""
    for record in records:
        if payload := payload_of(record):
            yield record, payload


def payload_of(record: Record) -> Payload | None:
    kind = PAYLOADS.get(record.type)
    try:
        return msgspec.convert(record.payload, kind, strict=False) if kind else None
    except msgspec.ValidationError as error:
        raise TranscriptError(f"record {record.id} is not a valid {record.type!r}: {error}") from None


def child_file(parent: Path | None, child_path: str) -> Path | None:
    """Gives the file that a `subagent-spawned` record's `child-path` names, if it is there."""
    if not child_path:
        return None
    path = (parent.parent if parent else Path()) / child_path
    return path if path.is_file() else None
