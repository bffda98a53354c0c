"""Connections to PostgreSQL, on which every call ends in a bounded time."""

import contextlib
import functools
import hashlib
import itertools
import queue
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
from retinue.stores.sql import Refused, Row, Values

_CONNECTIONS = 4  # and one more, so that what is urgent never queues behind other work
_CONNECT_SECONDS = 5
_QUIET_SECONDS = 10.0
_PLAN_SECONDS = 3.0  # a plan that was made for a small table may read all of one that has grown
_SLOWEST_BYTES_PER_SECOND = 2**21
_DEFAULTS = {"connect_timeout": _CONNECT_SECONDS, "fallback_application_name": "retinue"}
_MISPLACED_AT = re.compile(r"^\w+://[^/@]*[/@][^?]*@")
# Error codes, by how they start. A server is read-only during a failover.
_DISCONNECTED = ("08", "57P")
_PASSING = ("25006", "40", "53200", "53300", "55P03", "57")
_REFUSALS = ("23505", "23514")
_PARAMETER = re.compile(r"(?<!:):(\w+)")
_SETTINGS = (
    "lock_timeout = '5s'",
    "extra_float_digits = 3",  # some servers round the times that they give, and a listing goes on from those
    # Every statement is meant to follow an index, and the planner would otherwise go by statistics, which lag
    # behind a queue.
    "plan_cache_mode = force_generic_plan",
    *(
        f"{name} = off"
        for name in ("jit", "enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin")
    ),
)
_ISOLATION = "TRANSACTION ISOLATION LEVEL READ COMMITTED"
_FOR_THE_SESSION = ";SET ".join((f"SET SESSION CHARACTERISTICS AS {_ISOLATION}", *_SETTINGS)).encode()
_FOR_ONE_SCRIPT = ";SET LOCAL ".join((f"SET {_ISOLATION}", *_SETTINGS)).encode()

Script = Sequence[tuple[str, Values]]  # statements, each with the values of its `:names`


class Address:
    """This is where a server is. As text it has no password."""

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


class _Statement:
    """The forms in which a statement is sent. `in_full` and `by_name` have a `%b` for each value."""

    def __init__(self, text: str) -> None:
        self.parameters: list[str] = _PARAMETER.findall(text)
        name, places = f"retinue_{hashlib.sha256(text.encode()).hexdigest()[:16]}", itertools.count(1)
        self.in_full = _PARAMETER.sub("%b", text.replace("%", "%%")).encode()
        self.preparation = f"PREPARE {name} AS {_PARAMETER.sub(lambda _: f'${next(places)}', text)}".encode()
        arguments = f"({', '.join('%b' for _ in self.parameters)})" if self.parameters else ""
        self.by_name = f"EXECUTE {name}{arguments}".encode()


_statement = functools.cache(_Statement)


class _Connection(psycopg.Connection[Row]):
    """Planning costs the server more than running, so a session keeps its settings and plans.

    A pooler lends its sessions to other clients, so there each script stands alone and leaves nothing behind.
    """

    plans_expire = 0.0

    @functools.cached_property
    def is_pooled(self) -> bool:
        """Whether a pooler is in between, which shows in the process number that it makes up."""
        [(process,)] = self.exchange(b"SELECT pg_backend_pid()", _CONNECT_SECONDS)
        return bool(process != self.pgconn.backend_pid)

    @functools.cached_property
    def converter(self) -> psycopg.abc.Transformer:
        return Transformer(self)

    @functools.cached_property
    def planned(self) -> set[_Statement]:
        self.exchange(_FOR_THE_SESSION, _CONNECT_SECONDS)
        return set()

    def run(self, script: Script, seconds: float) -> list[Row]:
        """Sends a script as one message, which the server starts on only when it has all of it."""
        parts, prepared = ([_FOR_ONE_SCRIPT], None) if self.is_pooled else ([], self.planned)
        if prepared and (now := time.monotonic()) > self.plans_expire:
            self.plans_expire = now + _PLAN_SECONDS
            parts.append(b"DISCARD PLANS")
        for text, values in script:
            statement = _statement(text)
            literals = tuple([self.converter.as_literal(values[name]) for name in statement.parameters])
            if prepared is None or ";" in text:  # only a single statement can be prepared
                parts.append(statement.in_full % literals)
                continue
            if statement not in prepared:
                self.exchange(statement.preparation, seconds)
                prepared.add(statement)
            parts.append(statement.by_name % literals)
        message = b";".join(parts)
        return self.exchange(message, seconds + len(message) / _SLOWEST_BYTES_PER_SECOND)

    def exchange(self, message: bytes, seconds: float) -> list[Row]:
        """Sends a message and gives its rows. It uses libpq, since psycopg's cursors have no timeout."""
        wire, deadline = self.pgconn, time.monotonic() + seconds

        def hear_more(events: int) -> None:
            if not _wait(events, deadline - time.monotonic(), wire.socket):
                raise TimeoutError(f"no reply in {seconds:.3g} s")
            wire.consume_input()

        wire.send_query(message)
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
                self.converter.set_pgresult(result)
                rows += self.converter.load_rows(0, result.ntuples, tuple)
            elif result.status == pq.ExecStatus.FATAL_ERROR:
                failure = failure or result
        self.converter.set_pgresult(None)  # or it would keep the last rows in memory
        if failure:
            code = (failure.error_field(pq.DiagnosticField.SQLSTATE) or b"08").decode()
            cause = (failure.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or b"").decode(errors="replace")
            if code.startswith(_DISCONNECTED):
                raise psycopg.OperationalError(cause or wire.get_error_message())
            kind = StoreUnreachable if code.startswith(_PASSING) else TranscriptError
            raise (Refused if code in _REFUSALS else kind)(cause)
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
    """Closes a pool on another thread, since that waits for any connection that is being made."""
    closing = threading.Thread(target=pool.close, args=(2 * _CONNECT_SECONDS,), daemon=True)
    try:
        closing.start()
        closing.join(0.1)
    except RuntimeError:  # the interpreter is ending
        pool.close()


class Connections:
    """Runs scripts on a pool, and after a failure on a new one, so no call waits for a pool's retries."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._turns = queue.SimpleQueue[None]()  # a semaphore, at a tenth of the cost of threading's
        for _ in range(_CONNECTIONS):
            self._turns.put(None)
        self._lock = threading.Lock()
        self._connections: _Connections | None = None

    def run(self, script: Script, seconds: float, urgent: bool = False) -> list[Row]:
        try:
            if not urgent:
                self._turns.get(timeout=seconds)
        except queue.Empty:
            raise _unreachable(self._address, "every connection is busy") from None
        try:
            with contextlib.suppress(psycopg.OperationalError):
                return self._run_once(script, seconds)
            return self._run_once(script, seconds)  # the server may have restarted since the last call
        except (psycopg.OperationalError, OSError, StoreUnreachable) as error:
            raise _unreachable(self._address, error) from None
        except (psycopg.Error, TranscriptError) as error:
            kind = type(error) if isinstance(error, TranscriptError) else TranscriptError
            raise kind(f"cannot use {self._address}: {error}") from None
        finally:
            if not urgent:
                self._turns.put(None)

    def _run_once(self, script: Script, seconds: float) -> list[Row]:
        if (earlier := self._connections) and earlier.failures:  # met in the background, and perhaps long ago
            self._discard(earlier)
        try:
            with self._lock:
                connections = self._connections = self._connections or _Connections(self._address)
        except RuntimeError as error:  # the process is at its limit of threads
            raise StoreUnreachable(str(error)) from None
        connection = self._connection_of(connections)
        try:
            return connection.run(script, seconds)
        except (psycopg.OperationalError, OSError, StoreUnreachable):
            self._discard(connections)  # the others may be broken too, or lead to a server that was replaced
            raise
        finally:
            connections.pool.putconn(connection)

    def _connection_of(self, connections: _Connections) -> _Connection:
        """Waits for a connection. The wait ends, since every call and every attempt to connect does."""
        while not connections.failures:
            with contextlib.suppress(PoolTimeout):
                return connections.pool.getconn(0.05)
        self._discard(connections)
        raise StoreUnreachable(connections.failures[0])

    def _discard(self, connections: _Connections) -> None:
        with self._lock:
            if self._connections is connections:
                self._connections = None
        connections.close()

    def close(self) -> None:
        if connections := self._connections:
            self._discard(connections)


class Listener:
    """Hears a channel on a thread and a connection of its own. Making one waits for its first try."""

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
                    listen = f"LISTEN {self._channel()}".encode()
                    with contextlib.closing(_Connection.connect(**self._address.parts)) as connection:
                        self._listen(connection, listen)
                except (psycopg.Error, OSError, TranscriptError) as error:
                    if not self._tried.is_set():
                        logger.warning("Signals from {} cannot be heard yet: {}", self._address, error)
                self._tried.set()
                self._stopped.wait(0.5)

    def _listen(self, connection: _Connection, listen: bytes) -> None:
        wire = connection.pgconn
        if connection.is_pooled and not self._is_direct:
            # A pooler would lend the listening session to its other clients.
            logger.warning(
                "{} is a pooler, so other replicas' work is noticed only by polling. "
                "Give PostgresStore the server's own address as `listen`.",
                self._address,
            )
            self._stopped.set()
            return
        connection.exchange(listen, _QUIET_SECONDS)
        self._tried.set()
        while not self._stopped.is_set():
            while notice := wire.notifies():
                self._hear(notice.extra)
            if _wait(select.POLLIN, _QUIET_SECONDS, wire.socket, self._bell.fileno()):
                wire.consume_input()
            else:  # a connection that was cut is as quiet as one with no news
                connection.exchange(listen, _QUIET_SECONDS)
