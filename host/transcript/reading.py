"""A transcript's lines as records, and records as lines."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from loguru import logger

from retinue.protocol.records import FORMAT_VERSION, PAYLOADS, Payload, Record
from retinue.stores.base import TranscriptError as TranscriptError
from retinue.stores.files import FileStore

_LINE_START = b'{"v":'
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


def read_records(
    lines: Iterable[bytes], name: str, on_torn: Callable[[], object] | None = None
) -> Iterator[Record]:
    """A last line that was cut short is left out."""
    fault = None
    for number, line in enumerate(lines, 1):
        if fault:
            raise fault
        try:
            yield _read_record(line, name)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            fault = TranscriptError(f"{name}, line {number}, is not a transcript record: {error}")
            if number == 1 and not _LINE_START.startswith(line[: len(_LINE_START)]):
                raise fault from None
    if fault:
        logger.warning("The last line of {} is cut short, and is left out.", name)
        if on_torn:
            on_torn()


def _read_record(line: bytes, name: str) -> Record:
    if (
        not line.startswith(b'{"v":1,')
        and (version := msgspec.json.decode(line, type=_Versioned).v) > FORMAT_VERSION
    ):
        raise TranscriptError(
            f"{name} has format version {version}, and this Retinue reads up to "
            f"version {FORMAT_VERSION}: upgrade it"
        )
    return _decode(line)


def read_file(path: Path, on_torn: Callable[[], object] | None = None) -> list[Record]:
    if not path.is_file():
        raise TranscriptError(
            f"cannot read {path}: {'Is a directory' if path.is_dir() else 'No such file or directory'}"
        )
    store, conversation = FileStore.of_file(path)
    return list(read_records(store.read(conversation, ""), str(path), on_torn))


def payloads(records: Iterable[Record]) -> Iterator[tuple[Record, Payload]]:
    """The records of the types that this release knows, each with its typed payload."""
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
    """Where a `subagent-spawned` record's `child-path` points, if anything is there."""
    if not child_path:
        return None
    path = (parent.parent if parent else Path()) / child_path
    return path if path.is_file() else None
