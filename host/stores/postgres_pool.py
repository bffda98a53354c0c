"""A few connections to PostgreSQL, on which every call ends in a bounded time.

psycopg's own pool reconnects on threads of its own, and reports a timeout in place of the cause.
"""

import re
import threading
from collections.abc import Mapping
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from retinue.stores import postgres_sql as sql
from retinue.stores.base import StoreUnreachable, TranscriptError

CALL_SECONDS = 10.0

_SETTINGS = "SET lock_timeout = '1s'; SET default_transaction_isolation = 'read committed'; SET jit = off"
_MISPLACED_AT = re.compile(r"^\w+://[^/@]*[/@][^?]*@")

Row = tuple[Any, ...]


class Locked(StoreUnreachable):
    """Another transaction has held a row for too long."""


class Address:
    """As text it has no password."""

    def __init__(self, dsn: str) -> None:
        try:
            parts = None if _MISPLACED_AT.match(dsn) else conninfo_to_dict(dsn)
        except (psycopg.Error, ValueError):  # its message may quote the password
            parts = None
        if parts is None:
            raise TranscriptError(
                "the PostgreSQL address is not valid: write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
                "with any @, / or % in a part as %40, %2F or %25"
            )
        self.parts: dict[str, Any] = {"connect_timeout": 5, **parts, "client_encoding": "utf8"}

    def __str__(self) -> str:
        shown = " ".join(
            f"{key}={self.parts[key]}" for key in ("host", "port", "dbname") if key in self.parts
        )
        return f"PostgreSQL ({shown})" if shown else "PostgreSQL"


class _Connection(psycopg.Connection[Row]):
    """A server's own timeouts are no help when it is frozen or cut off."""

    seconds = CALL_SECONDS

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, timeout or self.seconds)
        except errors._WaitTimeout:  # noqa: SLF001
            raise TimeoutError(f"no reply in {self.seconds:.3g} s") from None


class Pool:
    """`name` is what the server shows as these connections' application."""

    def __init__(self, address: Address, name: str, size: int) -> None:
        self._address, self._name = address, name
        self._turns = threading.BoundedSemaphore(size)
        self._idle: list[_Connection] = []

    def run(self, statement: str, values: Mapping[str, object], seconds: float = CALL_SECONDS) -> list[Row]:
        if not self._turns.acquire(timeout=seconds):
            raise StoreUnreachable(f"cannot use {self._address}: every connection is busy")
        try:
            if connection := self._take_idle():
                try:
                    return self._run_on(connection, statement, values, seconds)
                except psycopg.OperationalError as error:
                    if isinstance(error, errors.LockNotAvailable):
                        raise
                    self.close()  # the server may have restarted since these were last used
            return self._run_on(self._connect(), statement, values, seconds)
        except (psycopg.Error, OSError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise _kind_of(error)(f"cannot use {self._address}: {cause}") from None
        finally:
            self._turns.release()

    def _take_idle(self) -> _Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _run_on(
        self, connection: _Connection, statement: str, values: Mapping[str, object], seconds: float
    ) -> list[Row]:
        connection.seconds = seconds
        try:
            cursor = connection.execute(statement, values, binary=True)
            rows = cursor.fetchall() if cursor.rownumber is not None else []
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        return rows

    def _connect(self) -> _Connection:
        conninfo = make_conninfo(**{**self._address.parts, "application_name": self._name})
        # Not prepared: a plan made while the tables were nearly empty would go on scanning them whole.
        connection = _Connection.connect(conninfo, autocommit=True, prepare_threshold=None)
        try:
            connection.execute(_SETTINGS)
            try:
                [(version,)] = connection.execute(sql.READ_VERSION)
            except errors.UndefinedTable:
                connection.execute(sql.CREATE)
                [(version,)] = connection.execute(sql.READ_VERSION)
            if version != sql.VERSION:
                raise TranscriptError(
                    f"the tables in {self._address} have version {version}, and this Retinue uses "
                    f"version {sql.VERSION}: upgrade it"
                )
        except BaseException:
            connection.close()
            raise
        return connection

    def close(self) -> None:
        while connection := self._take_idle():
            connection.close()


def _kind_of(error: Exception) -> type[TranscriptError]:
    if isinstance(error, errors.LockNotAvailable):
        return Locked
    if isinstance(error, errors.ProgramLimitExceeded):
        return TranscriptError
    passing = (psycopg.OperationalError, errors.ReadOnlySqlTransaction, OSError)  # read-only: in a failover
    return StoreUnreachable if isinstance(error, passing) else TranscriptError
