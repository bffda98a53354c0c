"""The store on SQLite: `FileStore` in a folder that processes share, and `in_memory()`."""

import contextlib
import functools
import os
import secrets
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from retinue.stores import disk, sql, sqlite_erasing, upgrade
from retinue.stores.base import Signal, StoreUnreachable, TranscriptError
from retinue.stores.forks import around_fork
from retinue.stores.neighbours import Neighbours
from retinue.stores.sql_store import SqlStore

DATABASE = "retinue.db"
BUSY_SECONDS = 10.0

_OLDEST_SQLITE = (3, 33)
_WORDS = {
    "text": "text",
    "bytes": "blob",
    "held": "(CASE WHEN claim IS NULL THEN false ELSE is_alive(claim) END)",
    "expiry": "NULL",
    "differs_from": "IS NOT",
    "materialized": "",
    "skip_locked": "",
}
_PASSING = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_SETTINGS = """
PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 16777216; PRAGMA synchronous = NORMAL;
PRAGMA fullfsync = ON; PRAGMA secure_delete = ON
"""


class FileStore(SqlStore):
    """This is a SQLite database in `folder`. With `sync`, what it acknowledges survives a power cut."""

    def __init__(self, folder: str | os.PathLike[str], *, sync: bool = True) -> None:
        self.folder = Path(folder).resolve()
        super().__init__(_InFolder(self.folder, sync))

    def __repr__(self) -> str:
        return f"FileStore({str(self.folder)!r})"


def in_memory() -> SqlStore:
    """Makes a store that keeps its conversations for as long as it exists, closed or not."""
    return SqlStore(InMemory())


def for_sqlite(statement: str, columns: Sequence[str], **words: str) -> str:
    """Fills in a statement. A step with many rows is run once for each, so `given` is that row's values."""
    if statement.lstrip().startswith("UPDATE"):  # with a FROM it would make a temporary table each time
        statement = statement.replace("FROM {given}", "").replace("given.", ":")
    given = ", ".join(f":{column} AS {column}" for column in columns)
    return statement.format(given=f"(SELECT {given}) AS given", **_WORDS | words)


@functools.cache
def _in_dialect(statement: str, columns: tuple[str, ...] = ()) -> str:
    return for_sqlite(statement, columns)


def _connect(path: str | Path, is_alive: Callable[[str], bool]) -> sqlite3.Connection:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise TranscriptError(f"Retinue needs SQLite 3.33 or later, and Python has {sqlite3.sqlite_version}")
    connection = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    connection.create_function("is_alive", 1, is_alive)
    connection.execute("PRAGMA temp_store = MEMORY")
    return connection


def _run(connection: sqlite3.Connection, begin: str, steps: Sequence[sql.Step]) -> list[sql.Row]:
    rows: list[sql.Row] = []
    connection.execute(begin)
    with connection:
        for statement, values in steps:
            if isinstance(values, list):
                connection.executemany(_in_dialect(statement, tuple(values[0])), values)
            else:
                rows += connection.execute(_in_dialect(statement), values)
    return rows


@contextlib.contextmanager
def _using(place: object) -> Iterator[None]:
    try:
        yield
    except sqlite3.IntegrityError as error:
        raise sql.Refused(f"cannot write {place}: {error}") from None
    except (sqlite3.Error, OverflowError) as error:
        passing = getattr(error, "sqlite_errorcode", 0) & 0xFF in _PASSING
        raise (StoreUnreachable if passing else TranscriptError)(f"cannot use {place}: {error}") from error
    except OSError as error:
        raise disk.failure("use", place, error) from error


class _Connection:
    """A connection that is opened at its first use, and that one thread uses at a time."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._open: sqlite3.Connection | None = None
        self._close: Callable[[], object] = bool

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def opened(self, connect: Callable[[], sqlite3.Connection]) -> sqlite3.Connection:
        if self._open is None:
            self._open = connect()
            self._close = closing = weakref.finalize(self, self._open.close)
            closing.atexit = False  # other threads, and other calls at exit, may still write
        return self._open

    def close(self) -> None:
        with self.lock:
            self._close()
            self._open = None


class InMemory:
    """This is the `sql.Database` of `in_memory()`."""

    lease: float | None = None

    def __init__(self) -> None:
        self._connection = _Connection()
        self._name = secrets.token_hex(8)
        around_fork(self._connection, lambda connection: connection.lock)

    def _connect(self) -> sqlite3.Connection:
        connection = _connect(":memory:", bool)
        connection.executescript(f"PRAGMA page_size = 1024; {_in_dialect(sql.SCHEMA)}")
        return connection

    def writer(self) -> str:
        return self._name

    def write(self, steps: Sequence[sql.Step], *, sync: bool = True) -> list[sql.Row]:
        with self._connection.lock, _using("the store in memory"):
            return _run(self._connection.opened(self._connect), "BEGIN", steps)

    def read(self, steps: Sequence[sql.Step]) -> list[sql.Row]:
        return self.write(steps)

    def erase(self, conversation: str, steps: Sequence[sql.Step]) -> None:
        self.write(steps)

    def signal(self, signals: Sequence[Signal]) -> None:
        """Does nothing, since no other store has this database."""

    def listen(self, hear: sql.Hear) -> Callable[[], None]:
        return lambda: None

    def close(self) -> None:
        """Does nothing, since to close the connection would be to lose the data."""


class _InFolder:
    """This is a `FileStore`'s database. Reads have their own connection, so they never wait for a sync."""

    lease: float | None = None

    def __init__(self, folder: Path, sync: bool) -> None:
        self._folder, self._path, self._sync = folder, folder / DATABASE, sync
        self._neighbours = Neighbours(f"{self._path}-processes")
        self._writing, self._reading = _Connection(), _Connection()
        around_fork(self, _InFolder._closed)

    @contextlib.contextmanager
    def _closed(self) -> Iterator[None]:
        """Closes the connections for a fork. A child that inherited one would think it had the locks."""
        with self._reading.lock, self._writing.lock:
            self._reading.close()
            self._writing.close()
            yield

    def _connect(self) -> sqlite3.Connection:
        disk.make_private_folder(str(self._folder), sync=self._sync)
        # One at a time: SQLite waits for no other that starts its log, and to close a descriptor of the
        # file drops the locks that SQLite has on it in this process.
        with disk.turn_at(str(self._folder)), contextlib.ExitStack() as unless_ready:
            with contextlib.suppress(FileExistsError):
                os.close(disk.open_private(str(self._path), os.O_CREAT | os.O_EXCL))
            connection = _connect(self._path, self._neighbours.is_alive)
            unless_ready.callback(connection.close)
            connection.executescript(_SETTINGS)
            if not connection.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall():
                connection.executescript(f"BEGIN; {_in_dialect(sql.SCHEMA)} {sqlite_erasing.SCHEMA} COMMIT")

            def run(steps: Sequence[sql.Step]) -> list[sql.Row]:
                with _using(self._path):
                    return _run(connection, "BEGIN", steps)

            if not upgrade.is_current(run, self._path):
                upgrade.adopt(run, upgrade.in_folder(self._folder))
            unless_ready.pop_all()
        return connection

    def writer(self) -> str:
        with self._writing.lock, _using(self._path):
            self._writing.opened(self._connect)
            return self._neighbours.own_name()

    def read(self, steps: Sequence[sql.Step]) -> list[sql.Row]:
        with self._reading.lock, _using(self._path):
            if not (self._reading.is_open or self._has_anything()):
                return []
            return _run(self._reading.opened(self._connect), "BEGIN", steps)

    def _has_anything(self) -> bool:
        """Whether anything was ever stored here. If not, reading must not make a database."""
        return self._path.exists() or any(upgrade.transcripts_in(self._folder))

    def write(self, steps: Sequence[sql.Step], *, sync: bool = True) -> list[sql.Row]:
        with self._writing.lock, _using(self._path):
            connection = self._writing.opened(self._connect)
            connection.execute(f"PRAGMA synchronous = {'FULL' if sync and self._sync else 'NORMAL'}")
            return _run(connection, "BEGIN IMMEDIATE", steps)

    def erase(self, conversation: str, steps: Sequence[sql.Step]) -> None:
        with self._writing.lock, _using(self._path):
            connection = self._writing.opened(self._connect)
            upgrade.delete_files(self._folder, conversation)
            self.write(steps)
            sqlite_erasing.clear_away(connection, BUSY_SECONDS)

    def signal(self, signals: Sequence[Signal]) -> None:
        with _using(self._path):
            self._neighbours.signal(signals)

    def listen(self, hear: sql.Hear) -> Callable[[], None]:
        with _using(self._path):
            return self._neighbours.listen(hear)

    def close(self) -> None:
        with self._closed():
            self._neighbours.leave()
