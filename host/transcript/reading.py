"""Reading a transcript's lines."""

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from retinue.protocol.records import FORMAT_VERSION, PAYLOADS, Payload, Record
from retinue.stores.base import TranscriptError as TranscriptError

_LINE_START = b'{"v":'


class _Versioned(msgspec.Struct):
    v: int


@dataclass(slots=True)
class Contents:
    records: list[Record]
    size: int  # in bytes, without a torn last line
    torn: bool
    ends_in_newline: bool


def read_lines(data: bytes, name: str) -> Contents:
    lines = data.removeprefix(codecs.BOM_UTF8).rstrip().split(b"\n")
    records = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            version = msgspec.json.decode(line, type=_Versioned).v
            if version > FORMAT_VERSION:
                raise TranscriptError(
                    f"{name} has format version {version}, and this Retinue reads up to "
                    f"version {FORMAT_VERSION}: upgrade it"
                )
            records.append(msgspec.json.decode(line, type=Record))
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            # A file that is no transcript at all must not be taken for a torn one and emptied.
            if number == len(lines) and (records or _LINE_START.startswith(line[: len(_LINE_START)])):
                return Contents(records, len(data.rstrip()) - len(line), torn=True, ends_in_newline=True)
            raise TranscriptError(f"{name}, line {number}, is not a transcript record: {error}") from None
    return Contents(records, len(data), torn=False, ends_in_newline=not records or data.endswith(b"\n"))


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise TranscriptError(f"cannot read {path}: {error.strerror}") from error


def read_file(path: Path) -> Contents:
    return read_lines(read_bytes(path), str(path))


def payloads(records: Iterable[Record]) -> Iterator[tuple[Record, Payload]]:
    """The records of the types that this release knows, each with its typed payload."""
    for record in records:
        if kind := PAYLOADS.get(record.type):
            try:
                yield record, msgspec.convert(record.payload, kind, strict=False)
            except msgspec.ValidationError as error:
                raise TranscriptError(f"record {record.id} is not a valid {record.type!r}: {error}") from None


def child_file(parent: Path | None, child_path: str) -> Path | None:
    """Where a `subagent-spawned` record's `child-path` points, if anything is there."""
    if not child_path:
        return None
    path = (parent.parent if parent else Path()) / child_path
    return path if path.is_file() else None
