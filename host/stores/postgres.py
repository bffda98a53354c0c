"""`PostgresStore`: conversations in a database that several replicas share."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import msgspec

from retinue.stores import postgres_sql as sql
from retinue.stores.base import Batch, Claim, ClaimLost, Stored, StoreUnreachable, TranscriptError
from retinue.stores.forks import in_forked_child
from retinue.stores.names import check_key, check_log, escape, is_key, is_log, unescape

if TYPE_CHECKING:
    from retinue.stores.postgres_claims import PostgresClaim

BATCH_BYTES = 2**28

_STATEMENT_BYTES = 2**24
_PAGE_BYTES = 2**22
_PAGE_LINES = 1024
_LAST_NUMBER = 2**63 - 1
_APPEND_SECONDS = 10.0
_SLOWEST_BYTES_PER_SECOND = 2**21
_BULK_SECONDS = 30.0


class PostgresStore:
    """It connects, and makes its tables, on first use. A claim that is not renewed lasts `lease` seconds."""

    def __init__(self, dsn: str, *, lease: float = 10.0) -> None:
        if not 0 < lease < float("inf"):
            raise ValueError(f"lease must be a positive number of seconds, not {lease!r}")
        try:
            from retinue.stores.postgres_claims import Writer
            from retinue.stores.postgres_pool import Address
        except ImportError as error:
            raise ImportError("PostgresStore needs psycopg: pip install 'retinue[postgres]'") from error
        address = self._address = Address(dsn)
        self._new_writer = functools.partial(Writer, address, lease)
        self._writer = self._new_writer()
        in_forked_child(self, PostgresStore._forget_parent)

    def __repr__(self) -> str:
        return f"<PostgresStore on {self._address}>"

    def _forget_parent(self) -> None:
        self._writer.disown()
        self._writer = self._new_writer()

    def claim(self, conversation: str, on_lost: Callable[[], None]) -> Claim:
        return self._writer.claim(conversation, on_lost)

    def append(self, batches: Sequence[Batch]) -> Sequence[TranscriptError | None]:
        failures = [_refusal(batch) for batch in batches]
        unreachable: StoreUnreachable | None = None
        for places in _statements(batches, [place for place, failure in enumerate(failures) if not failure]):
            found = (
                [unreachable] * len(places) if unreachable else self._store([batches[at] for at in places])
            )
            for place, failure in zip(places, found, strict=True):
                failures[place] = failure
                unreachable = failure if isinstance(failure, StoreUnreachable) else unreachable
        return failures

    def _store(self, batches: list[Batch]) -> Sequence[TranscriptError | None]:
        seconds = _APPEND_SECONDS + sum(map(_size, batches)) / _SLOWEST_BYTES_PER_SECOND
        try:
            rows = self._writer.pool.run(
                sql.APPEND, {"writer": self._writer.name, **_columns(batches)}, seconds
            )
        except TranscriptError as error:
            if isinstance(error, StoreUnreachable) or len(batches) == 1:
                return [error] * len(batches)
            return [self._store([batch])[0] for batch in batches]  # one bad batch must fail no other
        held = {serial for (serial,) in rows}
        claims = [_claim_of(batch) for batch in batches]
        self._writer.lose([claim for claim in claims if claim.serial not in held])
        return [None if claim.serial in held else claim.refusal() for claim in claims]

    def read(self, conversation: str, log: str, after: int = 0) -> Iterator[bytes]:
        return self._pages(sql.PAGE_FORWARD, conversation, log, after, _PAGE_LINES)

    def read_back(self, conversation: str, log: str) -> Iterator[bytes]:
        return self._pages(sql.PAGE_BACKWARD, conversation, log, _LAST_NUMBER, 16)

    def _pages(self, statement: str, conversation: str, log: str, place: int, count: int) -> Iterator[bytes]:
        values = {"id": escape(conversation), "log": log, "bytes": _PAGE_BYTES}
        while is_log(log):
            rows = self._writer.pool.run(statement, {**values, "place": place, "count": count}, _BULK_SECONDS)
            yield from (data for _, data, _ in rows)
            if not rows or len(rows) == rows[0][2] < count:
                return
            place, count = rows[-1][0], min(count * 4, _PAGE_LINES)

    def logs(self, conversation: str) -> list[str]:
        return [
            log for (log,) in self._writer.pool.run(sql.LOGS, {"id": escape(conversation)}, _BULK_SECONDS)
        ]

    def blob(self, conversation: str, key: str) -> bytes | None:
        values = {"id": escape(conversation), "key": key}
        rows = self._writer.pool.run(sql.BLOB, values, _BULK_SECONDS) if is_key(key) else []
        return rows[0][0] if rows else None

    def conversations(self, *, unfinished: bool = False) -> list[Stored]:
        rows = self._writer.pool.run(sql.CONVERSATIONS, {"unfinished": unfinished}, _BULK_SECONDS)
        return [Stored(unescape(id) or id, *rest) for id, *rest in rows]

    def delete(self, conversation: str) -> None:
        claim = self._writer.claim(conversation, lambda: None)
        try:
            values = {"writer": self._writer.name, "serial": claim.serial}
            if not self._writer.pool.run(sql.DELETE, values, _BULK_SECONDS):
                raise ClaimLost(
                    f"cannot delete conversation {conversation!r}: another writer has taken it over"
                )
        finally:
            claim.release()

    def locate(self, conversation: str, log: str = "", blob: str | None = None) -> Path | None:
        return None

    def close(self) -> None:
        self._writer.close()


def _claim_of(batch: Batch) -> "PostgresClaim":
    return cast("PostgresClaim", batch.claim)


def _size(batch: Batch) -> int:
    return sum(len(line.data) for line in batch.lines) + sum(map(len, batch.blobs.values()))


def _refusal(batch: Batch) -> TranscriptError | None:
    try:
        for log in {line.log for line in batch.lines}:
            check_log(log)
        for key in batch.blobs:
            check_key(key)
    except TranscriptError as error:
        return error
    if _size(batch) > BATCH_BYTES:
        return TranscriptError(f"cannot write more than {BATCH_BYTES >> 20} MiB to a conversation at once")
    return _claim_of(batch).refusal()


def _statements(batches: Sequence[Batch], places: list[int]) -> Iterator[list[int]]:
    """As few as can be, each of a bounded size, and with one batch for a claim."""
    taken: dict[int, int] = {}
    size = 0
    for place in places:
        serial, more = _claim_of(batches[place]).serial, _size(batches[place])
        if serial in taken or (taken and size + more > _STATEMENT_BYTES):
            yield list(taken.values())
            taken, size = {}, 0
        taken[serial] = place
        size += more
    if taken:
        yield list(taken.values())


def _columns(batches: list[Batch]) -> dict[str, object]:
    by_serial = {_claim_of(batch).serial: batch for batch in batches}
    lines = [line for batch in batches for line in batch.lines]
    return {
        "serials": _array(list(by_serial)),
        "states": _array([batch.unfinished for batch in batches]),
        "line_serials": _array([serial for serial, batch in by_serial.items() for _ in batch.lines]),
        "logs": _array([line.log for line in lines]),
        "numbers": _array([line.number for line in lines]),
        "lines": [line.data for line in lines],
        "blob_serials": _array([serial for serial, batch in by_serial.items() for _ in batch.blobs]),
        "keys": _array([key for batch in batches for key in batch.blobs]),
        "blobs": [data for batch in batches for data in batch.blobs.values()],
    }


def _array(values: Sequence[int | str | None]) -> str:
    """PostgreSQL reads numbers, truth values and checked names as JSON writes them.

    psycopg would adapt a list item by item, in Python, which costs more than the rest of the call.
    """
    return f"{{{msgspec.json.encode(values)[1:-1].decode()}}}"
