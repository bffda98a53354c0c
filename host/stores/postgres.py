"""The store on PostgreSQL, for replicas on several machines."""

import contextlib
import functools
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

import msgspec

from retinue.stores import sql, upgrade
from retinue.stores.base import Signal, TranscriptError
from retinue.stores.forks import in_forked_child
from retinue.stores.names import escape, unescape
from retinue.stores.sql_store import SqlStore
from retinue.system.world import current_world

_WRITE_SECONDS = 10.0
_READ_SECONDS = 30.0
_UPGRADE_SECONDS = 600.0
_GATHER_SECONDS = 0.02
_MOST_UNSENT = 10_000  # signals, of which the oldest are then lost

_CLOCK = "date_part('epoch', statement_timestamp())"
_WORDS = {
    "text": 'text COLLATE "C"',
    "bytes": "bytea",
    "clock": _CLOCK,
    "held": f"(claim IS NOT NULL AND expires > {_CLOCK})",
    "differs_from": "IS DISTINCT FROM",
    "materialized": "MATERIALIZED",
    "skip_locked": "FOR NO KEY UPDATE SKIP LOCKED",
}
_COLUMN_TYPES = {
    **dict.fromkeys(("attempt", "acknowledged", "number", "second", "shard", *sql.FIGURES), "bigint"),
    **dict.fromkeys(("now", "wake_at", "asking_since", "cost"), "float8"),
}
_BINARY_COLUMNS = ("data", "key")

_EXISTS = "SELECT to_regclass(:table) IS NOT NULL"
_ONE_MAKER = "SET LOCAL lock_timeout = 0; SELECT pg_advisory_xact_lock(hashtext('retinue_version'))"
_CHANNEL = "SELECT 'retinue_' || 'retinue2_lines'::regclass::oid"
_WITHOUT_SYNC = "SET LOCAL synchronous_commit = off;"
_NOTIFY = "SELECT FROM pg_notify(:channel, :payload)"
_decode_signal = msgspec.json.Decoder(tuple[str, str, bytes]).decode


class PostgresStore(SqlStore):
    """A store that connects and makes its tables on first use. An unrenewed claim lasts `lease` seconds.

    If `dsn` leads to a pooler, `listen` is the server's own address, for one connection that hears signals.
    """

    def __init__(self, dsn: str, *, lease: float = 10.0, listen: str | None = None) -> None:
        if not 0 < lease < float("inf"):
            raise ValueError(f"lease must be a positive number of seconds, not {lease!r}")
        self._postgres = _Postgres(dsn, lease, listen)
        super().__init__(self._postgres)

    def __repr__(self) -> str:
        return f"<PostgresStore on {self._postgres.address}>"


@functools.cache
def _in_dialect(statement: str, lease: float, columns: tuple[str, ...] = ()) -> str:
    """Fills in a statement. All the rows of a step are sent as one value, in JSON."""
    types = ", ".join(f"{name} {_COLUMN_TYPES.get(name, 'text')}" for name in columns)
    read = (f"decode({name}, 'base64') AS {name}" if name in _BINARY_COLUMNS else name for name in columns)
    given = f"(SELECT {', '.join(read)} FROM json_to_recordset(:rows) AS sent ({types})) AS given"
    return statement.format(given=given, expiry=f"{_CLOCK} + {lease}", **_WORDS)


class _Postgres:
    """This is the `sql.Database` of a `PostgresStore`."""

    def __init__(self, dsn: str, lease: float, listen: str | None) -> None:
        try:
            from retinue.stores import postgres_wire
        except ImportError as error:
            raise ImportError(
                "PostgresStore needs psycopg and psycopg-pool: install the extra `postgres`"
            ) from error
        self._wire = postgres_wire
        self.address = postgres_wire.Address(dsn)
        self._direct = None if listen is None else postgres_wire.Address(listen)
        self.lease: float | None = lease
        self._lease = lease
        self._channel: str | None = None  # known once the tables are ready
        self._start()
        in_forked_child(self, _Postgres._start)

    def _start(self) -> None:
        self._name = f"retinue-{secrets.token_hex(12)}"
        self._pool = self._wire.Connections(self.address)
        self._preparing, self._pausing = threading.Lock(), threading.Lock()
        self._unsent = deque[str](maxlen=_MOST_UNSENT)

    def writer(self) -> str:
        return self._name

    def _run(self, steps: Sequence[sql.Step], seconds: float, urgent: bool = False) -> list[sql.Row]:
        script = []
        for statement, values in steps:
            columns = tuple(values[0]) if isinstance(values, list) else ()
            if isinstance(values, list):
                values = {"rows": msgspec.json.encode(values).decode()}
            script.append((_in_dialect(statement, self._lease, columns), values))
        return self._pool.run(script, seconds, urgent)

    def _exists(self, table: str) -> bool:
        return bool(self._run([(_EXISTS, {"table": table})], _WRITE_SECONDS)[0][0])

    def _prepare(self) -> str:
        """Gives the channel of these tables' signals, since one database may hold several stores."""
        if self._channel is None:
            run = functools.partial(self._run, seconds=_UPGRADE_SECONDS)
            has_tables = self._exists("retinue_version")  # in an outage it fails here, and holds up no other
            with self._preparing:
                if self._channel is None:
                    if not (has_tables and upgrade.is_current(run, self.address)):
                        run([(_ONE_MAKER, {}), (sql.SCHEMA, {})])
                        has_old = self._exists(upgrade.OLD_TABLE)
                        upgrade.adopt(run, upgrade.in_tables(run, self.address) if has_old else ())
                    [(self._channel,)] = run([(_CHANNEL, {})])
        return str(self._channel)

    def read(self, steps: Sequence[sql.Step]) -> list[sql.Row]:
        self._prepare()
        return self._run(steps, _READ_SECONDS)

    def write(self, steps: Sequence[sql.Step], *, sync: bool = True) -> list[sql.Row]:
        self._prepare()
        if steps[0][0] is sql.RENEW:
            return self._run(steps, self._lease / 3, urgent=True)
        return self._run(steps if sync else [(_WITHOUT_SYNC, {}), *steps], _WRITE_SECONDS)

    def erase(self, conversation: str, steps: Sequence[sql.Step]) -> None:
        self._prepare()
        old = upgrade.DELETE_OLD if self._exists(upgrade.OLD_TABLE) else ()
        self._run([*steps, *((step, {"id": escape(conversation)}) for step in old)], _READ_SECONDS)

    def signal(self, signals: Sequence[Signal]) -> None:
        self._unsent += [msgspec.json.encode((self._name, escape(id), data)).decode() for id, data in signals]
        if self._pausing.acquire(blocking=False):
            try:
                self._notify()
            finally:
                current_world().start_thread(self._pause)

    def _pause(self) -> None:
        """Lets signals gather for a moment and go together, since each notification wakes every replica."""
        time.sleep(_GATHER_SECONDS)
        self._pausing.release()
        if self._unsent:
            with contextlib.suppress(TranscriptError):
                self.signal(())

    def _notify(self) -> None:
        """Notifies in a transaction of its own, since one that notifies commits under a global lock."""
        if payloads := [self._unsent.popleft() for _ in range(len(self._unsent))]:
            channel = self._prepare()
            self._run([(_NOTIFY, {"channel": channel, "payload": each}) for each in payloads], _WRITE_SECONDS)

    def listen(self, hear: sql.Hear) -> Callable[[], None]:
        def notified(payload: bytes) -> None:
            with contextlib.suppress(msgspec.DecodeError):
                sender, id, data = _decode_signal(payload)
                if sender != self._name:
                    hear(unescape(id) or id, data)

        address, is_direct = self._direct or self.address, self._direct is not None
        return self._wire.Listener(address, is_direct, self._prepare, notified).stop

    def close(self) -> None:
        with self._pausing, contextlib.suppress(TranscriptError):
            self._notify()
        self._pool.close()
