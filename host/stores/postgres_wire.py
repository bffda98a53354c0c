"""Connections to PostgreSQL, on which every call ends in a bounded time and leaves no state behind."""

import contextlib
import re
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import psycopg
from loguru import logger
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool, PoolTimeout

from retinue.stores.base import StoreUnreachable, TranscriptError
from retinue.stores.forks import in_forked_child
from retinue.stores.sql import Refused, Row

_CONNECTIONS = 4  # and one more, so that what is urgent never queues behind other work
_CONNECT_SECONDS = 5
_QUIET_SECONDS = 10.0
_DEFAULTS = {"connect_timeout": _CONNECT_SECONDS, "fallback_application_name": "retinue"}
_MISPLACED_AT = re.compile(r"^\w+://[^/@]*[/@][^?]*@")
# Error codes, by how they start. A server is read-only during a failover.
_DISCONNECTED = ("08", "57P")
_PASSING = ("25006", "40", "53200", "53300", "55P03", "57")
_REFUSALS = ("23505", "23514")

_Connection = psycopg.Connection[Row]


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
        self.parts: dict[str, Any] = {**_DEFAULTS, **parts, "client_encoding": "utf8"}

    def __str__(self) -> str:
        shown = " ".join(
            f"{key}={self.parts[key]}" for key in ("host", "port", "dbname") if key in self.parts
        )
        return f"PostgreSQL ({shown})" if shown else "PostgreSQL"


def _unreachable(address: Address, cause: object) -> StoreUnreachable:
    first_line = str(cause).strip().partition("\n")[0]
    return StoreUnreachable(f"cannot use {address}: {first_line}")


def _wait(events: int, seconds: float, *descriptors: int) -> bool:
    waiting = select.poll()
    for descriptor in descriptors:
        waiting.register(descriptor, events)
    return bool(waiting.poll(max(0, seconds) * 1000))


def _exchange(
    connection: _Connection, address: Address, pieces: Sequence[object], seconds: float
) -> list[Row]:
    """Run text that has a value between each two pieces. It uses libpq, since cursors have no timeout."""
    wire, adapter, deadline = connection.pgconn, Transformer(connection), time.monotonic() + seconds

    def hear_more(events: int) -> None:
        if not _wait(events, deadline - time.monotonic(), wire.socket):
            raise TimeoutError(f"no reply in {seconds:.3g} s")
        wire.consume_input()

    parts = (adapter.as_literal(piece) if at % 2 else str(piece).encode() for at, piece in enumerate(pieces))
    wire.send_query(b"".join(parts))
    while wire.flush():
        hear_more(select.POLLIN | select.POLLOUT)
    rows: list[Row] = []
    failure = None
    while True:
        while wire.is_busy():
            hear_more(select.POLLIN)
        if (result := wire.get_result()) is None:
            break
        if result.ntuples:
            adapter.set_pgresult(result)
            rows += adapter.load_rows(0, result.ntuples, tuple)
        elif result.status == pq.ExecStatus.FATAL_ERROR:
            failure = failure or result
    if failure:
        code = (failure.error_field(pq.DiagnosticField.SQLSTATE) or b"08").decode()
        cause = (failure.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or b"").decode(errors="replace")
        if code.startswith(_DISCONNECTED):
            raise psycopg.OperationalError(cause or wire.get_error_message())
        kind = StoreUnreachable if code.startswith(_PASSING) else TranscriptError
        raise (Refused if code in _REFUSALS else kind)(f"cannot use {address}: {cause}")
    return rows


class _Connections:
    """psycopg's pool connects on its own threads and hides why it cannot, so `failures` keeps the cause."""

    def __init__(self, address: Address) -> None:
        failures: list[psycopg.Error] = []
        self.failures = failures

        class Reporting(_Connection):
            @classmethod
            def connect(cls, *arguments: Any, **options: Any) -> Self:
                try:
                    return super().connect(*arguments, **options)
                except psycopg.Error as error:
                    failures.append(error)
                    raise

        self.pool = ConnectionPool[_Connection](
            connection_class=Reporting,
            kwargs={**address.parts, "autocommit": True},
            min_size=0,
            max_size=_CONNECTIONS + 1,
            num_workers=1,
            name="retinue",
            open=True,
        )
        self.close = weakref.finalize(self, _close, self.pool)
        in_forked_child(self, lambda inherited: _inherited.append(inherited.close.detach()))


# Pools of a parent process. To close one, or to let it be collected, would end the parent's sessions.
_inherited: list[object] = []


def _close(pool: ConnectionPool[_Connection]) -> None:
    """On a thread of its own, since it waits for a connection that is being made."""
    closing = threading.Thread(target=pool.close, args=(2 * _CONNECT_SECONDS,), daemon=True)
    try:
        closing.start()
        closing.join(0.1)
    except RuntimeError:  # the interpreter is ending
        pool.close()


class Connections:
    """After a failure it starts afresh, so that a call is never left to wait for a pool's own retries."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._turns = threading.BoundedSemaphore(_CONNECTIONS)
        self._lock = threading.Lock()
        self._connections: _Connections | None = None

    def run(self, pieces: Sequence[object], seconds: float, urgent: bool = False) -> list[Row]:
        if not (urgent or self._turns.acquire(timeout=seconds)):
            raise _unreachable(self._address, "every connection is busy")
        try:
            with contextlib.suppress(psycopg.OperationalError):
                return self._run_once(pieces, seconds)
            return self._run_once(pieces, seconds)  # the server may have restarted since the last call
        except (psycopg.OperationalError, OSError) as error:
            raise _unreachable(self._address, error) from None
        except psycopg.Error as error:
            raise TranscriptError(f"cannot use {self._address}: {error}") from None
        finally:
            if not urgent:
                self._turns.release()

    def _run_once(self, pieces: Sequence[object], seconds: float) -> list[Row]:
        if (earlier := self._connections) and earlier.failures:  # met in the background, and perhaps long ago
            self._discard(earlier)
        with self._lock:
            connections = self._connections = self._connections or _Connections(self._address)
        connection = self._connection_of(connections)
        try:
            return _exchange(connection, self._address, pieces, seconds)
        except (psycopg.OperationalError, OSError, StoreUnreachable):
            self._discard(connections)  # the others may be broken too, or lead to a server that was replaced
            raise
        finally:
            connections.pool.putconn(connection)

    def _connection_of(self, connections: _Connections) -> _Connection:
        """It ends, since an attempt to connect does, and since no call keeps a connection for ever."""
        while not connections.failures:
            with contextlib.suppress(PoolTimeout):
                return connections.pool.getconn(0.05)
        self._discard(connections)
        raise _unreachable(self._address, connections.failures[0])

    def _discard(self, connections: _Connections) -> None:
        with self._lock:
            if self._connections is connections:
                self._connections = None
        connections.close()

    def close(self) -> None:
        if connections := self._connections:
            self._discard(connections)


class Listener:
    """A thread that hears a channel on a connection of its own. It is made once the first try has ended."""

    def __init__(
        self, address: Address, is_direct: bool, channel: Callable[[], str], hear: Callable[[bytes], None]
    ) -> None:
        self._address, self._is_direct, self._channel, self._hear = address, is_direct, channel, hear
        self._tried, self._stopped = threading.Event(), threading.Event()
        self._bell, self._ringer = socket.socketpair()
        threading.Thread(target=self._keep_listening, name="retinue-signals", daemon=True).start()
        self._tried.wait(_CONNECT_SECONDS)

    def stop(self) -> None:
        self._stopped.set()
        with contextlib.suppress(OSError):
            self._ringer.send(b"!")

    def _keep_listening(self) -> None:
        with self._bell, self._ringer:
            while not self._stopped.is_set():
                try:
                    listen = f"LISTEN {self._channel()}"
                    with contextlib.closing(_Connection.connect(**self._address.parts)) as connection:
                        self._listen(connection, listen)
                except (psycopg.Error, OSError, TranscriptError) as error:
                    if not self._tried.is_set():
                        logger.warning("Signals from {} cannot be heard yet: {}", self._address, error)
                self._tried.set()
                self._stopped.wait(0.5)

    def _listen(self, connection: _Connection, listen: str) -> None:
        wire = connection.pgconn
        [(process,)] = _exchange(connection, self._address, ["SELECT pg_backend_pid()"], _QUIET_SECONDS)
        if process != wire.backend_pid and not self._is_direct:
            # A pooler would lend the listening session to its other clients.
            logger.warning(
                "{} is a pooler, so other replicas' work is noticed only by polling. "
                "Give PostgresStore the server's own address as `listen`.",
                self._address,
            )
            self._stopped.set()
            return
        _exchange(connection, self._address, [listen], _QUIET_SECONDS)
        self._tried.set()
        while not self._stopped.is_set():
            while notice := wire.notifies():
                self._hear(notice.extra)
            if _wait(select.POLLIN, _QUIET_SECONDS, wire.socket, self._bell.fileno()):
                wire.consume_input()
            else:  # a connection that was cut is as quiet as one with no news
                _exchange(connection, self._address, [listen], _QUIET_SECONDS)
