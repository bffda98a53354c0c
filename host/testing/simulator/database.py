"""The simulator's database: the production SQL on SQLite, which can have the leases that PostgreSQL has."""

import atexit
import functools
import math
import sqlite3
import weakref
from collections.abc import Callable, Sequence

from retinue.stores import sql
from retinue.stores.base import Batch, ClaimLost, Signal, StoreUnreachable, TranscriptError
from retinue.stores.sql_store import SqlStore
from retinue.stores.sqlite import for_sqlite
from retinue.testing.simulator.loop import Moment, VirtualLoop, virtual_loop
from retinue.testing.simulator.world import VirtualWorld

_LEASES = {"clock": ":clock", "held": "(claim IS NOT NULL AND expires > :clock)", "expiry": ":expiry"}
_spare: list[sqlite3.Connection] = []  # they keep their prepared statements for the next seed


@functools.cache
def _in_dialect(statement: str, columns: tuple[str, ...] = ()) -> str:
    return for_sqlite(statement, columns, **_LEASES).replace("ANY(ARRAY(", "((").replace("greatest(", "max(")


def _empty_database() -> sqlite3.Connection:
    if _spare:
        connection = _spare.pop()
        for (table,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            connection.execute(f"DELETE FROM {table}")
        return connection
    connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    atexit.register(connection.close)
    connection.create_function("split_part", 3, lambda text, mark, place: text.split(mark)[place - 1])
    connection.executescript(f"PRAGMA temp_store = MEMORY; {_in_dialect(sql.SCHEMA)}")
    return connection


class Server:
    """A claim lasts `lease` seconds, or else until it is released. `loss` is the share of signals lost."""

    def __init__(self, world: VirtualWorld, lease: float | None = None, loss: float = 0) -> None:
        self.world, self.lease, self.loss = world, lease, loss
        self.listeners: dict[Link, tuple[VirtualLoop, sql.Hear]] = {}
        self._connection = _empty_database()
        weakref.finalize(self, _spare.append, self._connection)

    def run(self, steps: Sequence[sql.Step]) -> list[sql.Row]:
        rows: list[sql.Row] = []
        times = {"clock": self.world.now(), "expiry": self.world.now() + (self.lease or math.inf)}
        self._connection.execute("BEGIN")
        try:
            with self._connection:
                for statement, values in steps:
                    columns = tuple(values[0]) if isinstance(values, list) else ()
                    for row in values if isinstance(values, list) else [values]:
                        rows += self._connection.execute(_in_dialect(statement, columns), {**row, **times})
                    if statement in (sql.FENCE, sql.POST):
                        self.world.last_write = self.world.time
        except sqlite3.IntegrityError as error:
            raise sql.Refused(str(error)) from None
        return rows


class Link:
    """This is one process's `sql.Database` on the server. `failing` is the share of its calls that fail."""

    def __init__(self, server: Server, name: str = "host") -> None:
        self._server, self._name, self._random = server, name, server.world.random
        self.lease, self.failing = server.lease, 0.0

    def fails(self) -> bool:
        return self._random() < self.failing

    def writer(self) -> str:
        return self._name

    def read(self, steps: Sequence[sql.Step]) -> list[sql.Row]:
        if self.fails():
            raise StoreUnreachable("the store cannot be reached")
        return self._server.run(steps)

    def write(self, steps: Sequence[sql.Step], *, sync: bool = True) -> list[sql.Row]:
        """Runs a script, at times twice: where calls fail, a first try may land with no word of it."""
        if self.fails() and not self.fails():
            self._server.run(steps)
        return self.read(steps)

    def erase(self, conversation: str, steps: Sequence[sql.Step]) -> None:
        self.write(steps)

    def signal(self, signals: Sequence[Signal]) -> None:
        for signal in () if self.fails() else signals:
            for link, (loop, hear) in self._server.listeners.items():
                if not (link is self or link.fails() or self._random() < self._server.loss):
                    loop.moments.append(
                        Moment("store thread hears a signal", functools.partial(hear, *signal))
                    )

    def listen(self, hear: sql.Hear) -> Callable[[], None]:
        self._server.listeners[self] = virtual_loop(), hear
        return self.close

    def close(self) -> None:
        self._server.listeners.pop(self, None)


class FragileStore(SqlStore):
    """One process at a time writes to it. Until `away_until`, a write fails, and may have landed."""

    def __init__(self, world: VirtualWorld) -> None:
        super().__init__(Link(Server(world)))
        self._world, self.away_until, self.is_dead = world, 0.0, False

    def append(self, batches: Sequence[Batch]) -> Sequence[TranscriptError | None]:
        if self.is_dead:
            return [ClaimLost("the process is dead") for _ in batches]
        if self._world.time >= self.away_until:
            return super().append(batches)
        super().append([batch for batch in batches if self._world.random() < 0.4])
        return [StoreUnreachable("the store is away") for _ in batches]

    def restart(self) -> None:
        """Lets the dead process's claims expire, and ends any outage."""
        self.close()
        self.away_until, self.is_dead = 0.0, False
