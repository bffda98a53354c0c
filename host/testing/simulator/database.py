"""The database of a simulated fleet: the production SQL on SQLite, with the leases that PostgreSQL has."""

import functools
import random
import sqlite3
from collections.abc import Callable, Sequence

from retinue.stores import sql
from retinue.stores.base import Signal, StoreUnreachable
from retinue.testing.simulator.loop import Moment, VirtualLoop, VirtualWorld

_LEASE = 10.0
_WORDS = {
    "text": "text",
    "bytes": "blob",
    "clock": "clock()",
    "held": "(claim IS NOT NULL AND expires > clock())",
    "expiry": f"clock() + {_LEASE}",
    "differs_from": "IS NOT",
    "materialized": "",
    "skip_locked": "",
}


@functools.cache
def _in_dialect(statement: str, columns: tuple[str, ...] = ()) -> str:
    given = ", ".join(f":{column} AS {column}" for column in columns)
    text = statement.format(given=f"(SELECT {given}) AS given", **_WORDS)
    return text.replace("ANY(ARRAY(", "((").replace("greatest(", "max(")


class Server:
    """The seed decides which share of the signals it loses: none, some or all."""

    def __init__(self, world: VirtualWorld, choose: random.Random) -> None:
        self.choose, self._world, self._loss = choose, world, choose.choice((0, 0, 0.3, 1))
        self.listeners: dict[Link, sql.Hear] = {}
        self.connection = connection = sqlite3.connect(":memory:", isolation_level=None)
        connection.create_function("clock", 0, world.now)
        connection.create_function("split_part", 3, lambda text, mark, place: text.split(mark)[place - 1])
        connection.executescript(f"PRAGMA page_size = 1024; {_in_dialect(sql.SCHEMA)}")

    def run(self, steps: Sequence[sql.Step]) -> list[sql.Row]:
        rows: list[sql.Row] = []
        self.connection.execute("BEGIN")
        try:
            with self.connection:
                for statement, values in steps:
                    columns = tuple(values[0]) if isinstance(values, list) else ()
                    for row in values if isinstance(values, list) else [values]:
                        rows += self.connection.execute(_in_dialect(statement, columns), row)
                    if statement in (sql.FENCE, sql.POST):
                        self._world.last_write = self._world.time
        except sqlite3.IntegrityError as error:
            raise sql.Refused(str(error)) from None
        return rows

    def signal(self, sender: "Link", conversation: str, data: bytes) -> None:
        for link, hear in self.listeners.items():
            if not (link is sender or link.fails() or self.choose.random() < self._loss):
                arrive = functools.partial(hear, conversation, data)
                link.loop.moments.append(Moment("store thread hears a signal", arrive))


class Link:
    """One process's way to the server, as a `sql.Database`. `failing` is the share of its calls that fail."""

    lease: float | None = _LEASE

    def __init__(self, server: Server, name: str, loop: VirtualLoop) -> None:
        self._server, self._name, self.loop = server, name, loop
        self.failing = 0.0

    def fails(self) -> bool:
        return self._server.choose.random() < self.failing

    def writer(self) -> str:
        return self._name

    def read(self, steps: Sequence[sql.Step]) -> list[sql.Row]:
        if self.fails():
            raise StoreUnreachable("the store cannot be reached")
        return self._server.run(steps)

    def write(self, steps: Sequence[sql.Step], *, sync: bool = True) -> list[sql.Row]:
        """Where only some calls fail, the first try may land with no word of it, and a second is made."""
        if self.fails() and not self.fails():
            self._server.run(steps)
        return self.read(steps)

    def erase(self, conversation: str, steps: Sequence[sql.Step]) -> None:
        self.write(steps)

    def signal(self, signals: Sequence[Signal]) -> None:
        for signal in () if self.fails() else signals:
            self._server.signal(self, *signal)

    def listen(self, hear: sql.Hear) -> Callable[[], None]:
        self._server.listeners[self] = hear
        return self.close

    def close(self) -> None:
        self._server.listeners.pop(self, None)
