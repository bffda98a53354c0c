"""What code had been given before, read back from its agent's log.

An *attempt* is one pass of some code, however often a restart cuts it short: a function's answer to one
prompt, or one call of a tool. It gets back every result of its own. From the attempts that failed just before
it, it also gets the children that had completed.
"""

import hashlib
import re
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from retinue.protocol import records as r
from retinue.transcript.reading import encode, payload_of, read_records
from retinue.transcript.transcript import Transcript
from retinue.transcript.writer import Writer

_TYPE = re.compile(rb'\{"v":[^{]{0,80}"type":"(tool-ended|code-completed|run-started|rewind)"')
_SCHEMA = """
PRAGMA cache_size = -256;
PRAGMA journal_mode = OFF;
CREATE TABLE occurrences (content TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID;
CREATE TABLE ended (step TEXT, record BLOB);
"""
_COUNT = "INSERT INTO occurrences VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count"
_NEWEST = "SELECT -rowid, record FROM ended WHERE step = ? ORDER BY rowid LIMIT 1"
_decode = msgspec.msgpack.Decoder(r.CallEnded).decode


class Step(NamedTuple):
    """This is the id of a call that code makes. `name` is its key, or its content and occurrence."""

    attempt: str
    name: str
    content: str = ""

    @property
    def id(self) -> str:
        return "-".join(filter(None, self))

    @property
    def inherited_id(self) -> str:
        return f"-{self.name}-{self.content}"


class Placed(NamedTuple):
    """The end of a step, with its turn among the others.

    `place` orders the ends of steps. Those that are read back count up to -1, and new ones from 0.
    """

    place: int
    ended: r.CallEnded


class _Database(sqlite3.Connection):
    """A database with no name gets a file only when its cache is full, which SQLite unlinks at once."""

    def __init__(self, ended: Iterable[tuple[str, r.CallEnded]] = ()) -> None:
        super().__init__("", check_same_thread=False)
        self.executescript(_SCHEMA)
        rows = ((id, msgspec.msgpack.encode(record)) for id, record in ended)
        self.executemany("INSERT INTO ended VALUES (?, ?)", rows)
        self.execute("CREATE INDEX steps ON ended (step)")  # afterwards, which takes half the time

    def __del__(self) -> None:
        self.close()  # nobody else does if its loading was cancelled, and Python would warn


class Journal:
    """Finds earlier results. A script inherits only within its run, and a tool does not inherit.

    What grows with the number of steps is in a temporary database, of which 256 KiB stay in memory.
    """

    def __init__(self, transcript: Transcript, attempt: str, by: r.Starter) -> None:
        self._transcript, self._by = transcript, by
        self.attempt = _digest(attempt)[:12]
        self._content_of_key: dict[str, str] = {}
        self._cancelled: dict[str, list[float]] = {}  # by id, newest first, since a key can be tried again
        self._database, self._has_past = _Database(), False

    def step(self, content: object, key: str | None = None) -> Step:
        digest = _digest(content)
        if key is not None:
            step = Step(self.attempt, _digest(key), digest)
            if self._content_of_key.setdefault(step.name, digest) != digest:
                raise ValueError(f"the key {key!r} has already been used for something else")
            return step
        (occurrence,) = self._database.execute(_COUNT, (digest,)).fetchone()
        return Step(self.attempt, f"{digest}_{occurrence}")

    def recall(self, step: Step) -> Placed | None:
        """Gives how the step ended in this attempt, or else in one that it inherits from."""
        for id in (step.id, step.inherited_id) if self._has_past else ():
            if row := self._database.execute(_NEWEST, (id,)).fetchone():
                return Placed(row[0], _decode(row[1]))
        return None

    def take_cancel(self, step: Step) -> float | None:
        """If the code had cancelled this step, gives how long it had run by then. Each is given once."""
        return times.pop() if (times := self._cancelled.get(step.id)) else None

    async def load(self) -> None:
        """Reads the past, before the first step. All that has been recorded must be in the store by now."""
        writer = self._transcript.writer
        assert writer is not None
        for known in self._transcript.history.side_calls.values():
            if known.by:
                self._note_key(Step(*known.call.id.split("-")))
        loaded = await writer.read(lambda: _Database(self._read(writer)))
        self._database.close()
        self._database, self._has_past = loaded, True

    def close(self) -> None:
        self._database.close()

    def _read(self, writer: Writer) -> Iterator[tuple[str, r.CallEnded]]:
        """Yields the calls that can be reused, with their ids, from the newest."""
        inherits, self._cancelled = self._by != "tool", {}
        for line in writer.store.read_back(writer.conversation, self._transcript.log):
            if not _TYPE.match(line):
                continue
            (record,) = read_records([line], self._transcript.name, blob=writer.blob)
            match payload_of(record):
                case r.CallEnded(by=self._by) as ended:
                    step = Step(*ended.result.call_id.split("-"))
                    if step.attempt == self.attempt and ended.cancelled_after is not None:
                        self._cancelled.setdefault(step.id, []).append(ended.cancelled_after)
                    if ended.abandoned:
                        continue
                    if step.attempt == self.attempt:
                        self._note_key(step)
                        yield step.id, ended
                    elif inherits and ended.child and ended.child.outcome == "completed":
                        # The run that started it has paid for it.
                        yield step.inherited_id, replace(ended, child=replace(ended.child, spent=None))
                case r.CodeCompleted(by=self._by) as completed if completed.attempt != self.attempt:
                    if self._by == "code":
                        return
                    inherits = False  # two scripts can overlap, so more of its own may follow
                case r.RunOpened() if self._by != "code":
                    return
                case r.Rewound():
                    return

    def _note_key(self, step: Step) -> None:
        if step.content and step.attempt == self.attempt:
            self._content_of_key[step.name] = step.content


def _digest(value: object) -> str:
    return hashlib.sha256(encode(value)).hexdigest()[:24]
