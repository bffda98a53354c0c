"""The store, on any database that runs the scripts of `sql.py`."""

import contextlib
import datetime
import math
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import get_args

from loguru import logger

from retinue.protocol import Spent
from retinue.stores import base, sql
from retinue.stores.appending import BATCH_BYTES, Appender
from retinue.stores.base import Batch, Claim, DailyUsage, Glance, Item, Signal, State, Stored, TranscriptError
from retinue.stores.claims import Claims, not_found, spent_of
from retinue.stores.forks import in_forked_child
from retinue.stores.names import escape, is_key, is_log, mail_key, unescape
from retinue.system.world import current_world

SIGNAL_BYTES = 4096

_PAGE_BYTES = 2**22
_PAGE_LINES = 1024
_LARGEST = 2**62
_GLANCED_AT = (
    {"first": "", "last": "", "count": 64},  # the root's log
    {"first": base.EVENTS, "last": base.EVENTS, "count": 1},
    {"first": "0", "last": "~", "count": 64},  # the children's
)
_STATES: tuple[State, ...] = get_args(State)


class SqlStore:
    """A store that runs its calls as SQL. `base.Store` says what each method does."""

    def __init__(self, database: sql.Database) -> None:
        self._database = database
        self._signals = signals = _Signals(database)
        self._claims = Claims(database, lambda id: signals.send([(id, base.RELEASED)]))
        self._appender = Appender(database, self._claims)
        in_forked_child(self._claims, Claims.disown)
        in_forked_child(self._signals, _Signals.reset)

    def claim(
        self, conversation: str, on_lost: Callable[[], None], owner: str | None = None, *, make: bool = True
    ) -> Claim:
        return self._claims.claim(conversation, _owner(owner), on_lost, make)

    def claim_due(self, most: int, on_lost: Callable[[str], None]) -> list[Claim]:
        return list(self._claims.claim_due(most, on_lost))

    def next_due(self) -> float | None:
        steps: list[sql.Step] = [(sql.NEXT_DUE, {})]
        if self._database.lease:
            steps.append((sql.NEXT_EXPIRY, {"writer": self._database.writer(), "now": current_world().now()}))
        return min((time for (time,) in self._database.read(steps) if time is not None), default=None)

    def append(self, batches: Sequence[Batch]) -> Sequence[TranscriptError | None]:
        return self._appender.append(batches)

    def post(self, conversation: str, item: Item, owner: str | None = None, *, make: bool = True) -> bool:
        if len(item.data) > BATCH_BYTES:
            raise TranscriptError(f"cannot post more than {BATCH_BYTES >> 20} MiB to a conversation at once")
        id, key, now = escape(conversation), mail_key(item.key), current_world().now()
        values = {"id": id, "owner": _owner(owner), "now": now, "key": key, "data": item.data}
        steps = [(step, values) for step in (sql.MAKE if make else sql.LOCK, sql.WAS_POSTED, sql.POST)]
        if not (rows := self._database.write([*steps, (sql.NOTE_MAIL, [{"id": id}])])):
            raise not_found(conversation)
        self.signal((conversation, base.POSTED))  # also for a repeat, whose first try may have sent none
        return not rows[0][0]

    def mail(self, conversation: str) -> list[Item]:
        return [_item(*row) for row in self._database.read([(sql.MAIL, {"id": escape(conversation)})])]

    def glance(self, conversation: str) -> Glance:
        id = escape(conversation)
        newest = [(sql.NEWEST, {"id": id, **logs}) for logs in _GLANCED_AT]
        mail = []
        pages: dict[str, list[sql.Row]] = {"": [], base.EVENTS: []}
        for row in self._database.read([(sql.MAIL, {"id": id}), *newest]):
            match row:
                case key, data:
                    mail.append(_item(key, data))
                case log, number, data:
                    pages.setdefault(log, []).append((number, data))
        logs = {log: self._back_from(id, log, page) for log, page in pages.items()}
        return Glance(mail, logs, is_blank=not any(pages.values()))

    def _back_from(self, id: str, log: str, newest: list[sql.Row]) -> Iterator[bytes]:
        """Yields the lines that a glance brought, and then the earlier ones."""
        place = 1
        for number, data in newest:
            place = number + (data is None)
            if data is None:
                break
            yield data
        if place > 1:
            yield from self._pages(sql.PAGE_BACKWARD, id, log, place, _PAGE_LINES // 4)

    def read(self, conversation: str, log: str, after: int = 0) -> Iterator[bytes]:
        return self._pages(sql.PAGE_FORWARD, escape(conversation), log, min(after, _LARGEST), _PAGE_LINES)

    def read_back(self, conversation: str, log: str) -> Iterator[bytes]:
        return self._pages(sql.PAGE_BACKWARD, escape(conversation), log, _LARGEST, 16)

    def _pages(self, statement: str, id: str, log: str, place: int, count: int) -> Iterator[bytes]:
        while is_log(log):
            values = {"id": id, "log": log, "place": place, "count": count, "bytes": _PAGE_BYTES}
            rows = self._database.read([(statement, values)])
            yield from (data for _, data in rows)
            if len(rows) < count and sum(len(data) for _, data in rows) < _PAGE_BYTES:
                return
            place, count = rows[-1][0], min(count * 4, _PAGE_LINES)

    def logs(self, conversation: str) -> list[str]:
        return [log for (log,) in self._database.read([(sql.LOGS, {"id": escape(conversation)})])]

    def blob(self, conversation: str, key: str) -> bytes | None:
        values = {"id": escape(conversation), "name": key}
        rows = self._database.read([(sql.BLOB, values)]) if is_key(key) else []
        return rows[0][0] if rows else None

    def blob_keys(self, conversation: str) -> list[str]:
        return [key for (key,) in self._database.read([(sql.BLOB_KEYS, {"id": escape(conversation)})])]

    def locate(self, conversation: str, log: str = "", blob: str | None = None) -> Path | None:
        return None

    def find(self, conversation: str) -> Stored | None:
        rows = self._database.read([(sql.FIND, {"id": escape(conversation)})])
        return _stored(rows[0], asking=False) if rows else None

    def conversations(
        self,
        *,
        owner: str | None = None,
        states: Collection[State] | None = None,
        asking: bool = False,
        after: str | None = None,
        limit: int = 100,
    ) -> list[Stored]:
        if unknown := set(states or ()).difference(_STATES):
            raise TranscriptError(f"a state is one of {', '.join(_STATES)}, not {unknown.pop()!r}")
        time, id = _place(after) if after else (-_LARGEST if asking else _LARGEST, "")
        limit = max(0, min(limit, _LARGEST))
        values = {"owner": _owner(owner), "time": float(time), "id": id, "limit": limit}
        wanted = [state for state in _STATES if states is None or state in states]
        statement = sql.listing(wanted, of_owner=owner is not None, asking=asking)
        rows = self._database.read([(statement, values)]) if wanted else []
        rows.sort(key=lambda row: (_listed_at(row, asking), row[0]), reverse=not asking)
        return [_stored(row, asking) for row in rows[:limit]]

    def usage(self, *, owner: str | None = None, since: float | None = None) -> Spent:
        days = self._usage(sql.EVERYBODY if owner is None else _owner(owner), since)
        return sum((day.spent for day in days), Spent())

    def daily_usage(self, *, owner: str | None = None, since: float | None = None) -> list[DailyUsage]:
        return self._usage(None if owner is None else _owner(owner), since)

    def _usage(self, owner: str | None, since: float | None) -> list[DailyUsage]:
        """Sums whole days, and the first day from its minutes, since only a part of that may count."""
        first = int(max(0, min(since or 0, _LARGEST // 2))) // sql.MINUTE * sql.MINUTE
        midnight = first + -first % sql.DAY
        statement = sql.usage(of_owner=owner is not None)
        minutes = {"owner": owner, "span": sql.MINUTE, "first": first, "end": midnight}
        days = {"owner": owner, "span": sql.DAY, "first": midnight, "end": _LARGEST}
        return [
            DailyUsage(unescape(whose), str(datetime.date(1970, 1, 1) + datetime.timedelta(day)), spent)
            for day, whose, *figures in sorted(self._database.read([(statement, minutes), (statement, days)]))
            if (spent := spent_of(figures))
        ]

    def delete(self, conversation: str) -> None:
        id = escape(conversation)
        values = {"id": id, "owner": sql.NOBODY, "now": 0}
        self._database.erase(conversation, [(step, values) for step in sql.DELETE])
        self._claims.lose(id, "it has been deleted")
        self.signal((conversation, base.ERASED))

    def signal(self, *signals: Signal) -> None:
        for conversation, data in signals:
            escape(conversation)
            if len(data) > SIGNAL_BYTES:
                raise TranscriptError(f"a signal is at most {SIGNAL_BYTES} bytes long, not {len(data)}")
        self._signals.send(signals)

    def listen(self, hear: Callable[[str, bytes], None]) -> Callable[[], None]:
        return self._signals.listen(hear)

    def close(self) -> None:
        self._claims.close()
        self._signals.close()
        self._database.close()


class _Signals:
    """This store's listeners hear its own signals at once, and those of others through the database."""

    def __init__(self, database: sql.Database) -> None:
        self._database = database
        self.reset()

    def reset(self) -> None:
        self._listeners: dict[object, sql.Hear] = {}
        self._stop: Callable[[], None] | None = None
        self._lock = threading.RLock()

    def send(self, signals: Sequence[Signal]) -> None:
        for signal in signals:
            self._hear(*signal)
        with contextlib.suppress(TranscriptError):
            self._database.signal(signals)

    def _hear(self, conversation: str, data: bytes) -> None:
        for hear in self._listeners.copy().values():
            try:
                hear(conversation, data)
            except Exception:
                logger.exception("A listener failed on a signal of conversation {!r}", conversation)

    def listen(self, hear: sql.Hear) -> Callable[[], None]:
        def end() -> None:
            with self._lock:
                self._listeners.pop(end, None)
                if not self._listeners:
                    self.close()

        with self._lock:
            self._stop = self._stop or self._database.listen(self._hear)
            self._listeners[end] = hear
        return end

    def close(self) -> None:
        with self._lock:
            if self._stop:
                self._stop()
            self._listeners, self._stop = {}, None


def _owner(owner: str | None) -> str:
    return sql.NOBODY if owner is None else escape(owner, "an owner")


def _item(key: bytes, data: bytes) -> Item:
    return Item(key.decode(errors="surrogatepass"), data)


def _listed_at(row: sql.Row, asking: bool) -> float:
    return float(row[5] if asking else row[1])


def _stored(row: sql.Row, asking: bool) -> Stored:
    id, updated, held, state, owner, asking_since, *figures = row
    cursor = f"{_listed_at(row, asking)!r}_{id.encode().hex()}"
    return Stored(
        unescape(id) or id,
        updated,
        bool(held),
        state,
        unescape(owner),
        spent_of(figures),
        asking_since,
        cursor,
    )


def _place(cursor: str) -> tuple[float, str]:
    with contextlib.suppress(ValueError):
        written, spelt = cursor.split("_")
        time, id = float(written), bytes.fromhex(spelt).decode()
        if math.isfinite(time) and unescape(id):
            return time, id
    raise TranscriptError(f"{cursor[:80]!r} is not a cursor that a listing of conversations gave")
