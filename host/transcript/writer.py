"""Writing a conversation to its store: in order, in batches, and off the event loop."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context
from typing import NamedTuple, TypeVar

from loguru import logger

from retinue.protocol import AnyEvent, Spent
from retinue.protocol.records import FORMAT_VERSION, MessageAdded, Record
from retinue.protocol.spend import add_spent
from retinue.stores.base import (
    EVENTS,
    Batch,
    Claim,
    ClaimLost,
    Item,
    Line,
    Standing,
    StoreUnreachable,
    TranscriptError,
)
from retinue.system.future import Future, Promise, call_on, running_loop
from retinue.system.threads import on_store_thread
from retinue.system.world import current_world, this_process
from retinue.transcript.committer import Committer
from retinue.transcript.history import History
from retinue.transcript.reading import encode, last_number
from retinue.transcript.secrets import Secrets

LINGER = 0.035  # what nobody waits for is written within this time, with whatever has joined it
_TICK = 0.025  # such writes fall on ticks, so that the conversations of a busy host share a commit
OUTAGE_PATIENCE = 30.0
UNREADABLE_RETRY = 60.0
_RETRY_AFTER = 0.5

T = TypeVar("T")


class _Ready(NamedTuple):
    """How far a batch may go. `lines` and `takes` are counted over the writer's whole life."""

    lines: int
    takes: int
    blobs: dict[str, bytes]
    standing: Standing | None
    spent: Spent | None


class Writer:
    """This is a conversation's one writer. It keeps what fails to be stored, so a log never has a gap.

    One that `only_reads` takes no claim, and drops what it is given.
    """

    def __init__(
        self, committer: Committer, conversation: str, owner: str | None = None, *, only_reads: bool = False
    ) -> None:
        self.committer, self.store, self.conversation = committer, committer.store, conversation
        self.owner, self.only_reads = owner, only_reads
        self.world = current_world()
        self.lock = threading.RLock()  # an application's own records may come from any thread
        self.writing = threading.Lock()  # held while the store has a batch of its lines
        self.claim: Claim | None = None
        self.makes = True  # whether taking the claim makes a conversation that does not exist
        self.closed = self.lost = self.is_left_due = False
        self.root: History | None = None
        self.asking_since: dict[str, float] = {}  # by log, the time of its oldest open prompt
        self.spent: Spent | None = None  # under this claim
        self.spend_stored: Spent | None = None
        self.on_message: Callable[[str, MessageAdded], None] | None = None  # it is given the log's name
        self.on_trouble: Callable[[str], object] | None = None  # the claim is lost, or the store stays away
        self.on_stored: Callable[[int], None] | None = None
        self.loop: asyncio.AbstractEventLoop | None = None
        self.added = self.stored = 0  # lines, over its whole life
        self.last_event = 0
        self.mail_at_opening: Sequence[Item] = ()
        self._glanced: dict[str, Iterator[bytes]] = {}
        self._is_blank = False
        self._lines: list[Line] = []
        self._taken: list[str] = []
        self._ready = _Ready(0, 0, {}, None, None)
        self._takes_stored = 0
        self._standing_stored: Standing | None = None
        self.failure: TranscriptError | None = None  # of its last write, when it was closed
        self.attachments: set[str] = set()  # the keys of those that it has read or written
        self._blobs: dict[str, bytes] = {}
        self._waiters: list[tuple[int, Promise[None]]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._away_since: float | None = None
        self._process = this_process()

    @functools.cached_property
    def secrets(self) -> Secrets:
        return Secrets()

    def take_claim(self) -> Claim:
        """Claims the conversation, unless it has done so. It blocks."""
        if self.claim is None:
            self.claim = self.store.claim(self.conversation, self.lose_claim, self.owner, make=self.makes)
            self.owner = self.claim.owner or self.owner  # an operator names none
        return self.claim

    @property
    def holds_claim(self) -> bool:
        return self.claim is not None and self.claim.held

    def add(self, log: str, record: Record) -> int:
        """Queues a record, and gives the size of its line. The caller holds `lock`."""
        data = self.secrets.remove(encode(record))
        self._lines.append(Line(log, record.id, data))
        self.added += 1
        if self._timer is None:
            self._write_soon()
        return len(data)

    def take(self, key: str) -> None:
        """Removes an item from the mailbox, in the same write as the records that were made of it."""
        with self.lock:
            self._taken.append(key)
        self._write_soon()

    def charge(self, spent: Spent) -> None:
        self.spent = add_spent(self.spent, spent)

    def try_again(self) -> None:
        """Offers the store what it has failed to take, such as the end of a run that an outage outlasted."""
        if not (self.is_saved or self.lost):
            self._write_soon()

    def _write_soon(self) -> None:
        if self._timer is None and (loop := running_loop()):
            self.loop = loop
            self._timer = loop.call_at(
                (loop.time() + LINGER) // _TICK * _TICK, self._submit, context=Context()
            )

    @contextlib.contextmanager
    def glancing(self) -> Iterator[None]:
        """Fetches in one trip what `read_back` is about to be asked for. It blocks."""
        if not self.only_reads:
            self.take_claim()
        glance = self.store.glance(self.conversation)
        self.mail_at_opening, self._glanced, self._is_blank = glance.mail, dict(glance.logs), glance.is_blank
        try:
            yield
        finally:
            self._glanced, self._is_blank = {}, False

    def logs(self) -> list[str]:
        return [] if self._is_blank else self.store.logs(self.conversation)

    def read_back(self, log: str) -> Iterator[bytes]:
        return self._glanced.pop(log, None) or self.store.read_back(self.conversation, log)

    def find_last_event(self) -> None:
        """Finds the number that new events must follow. It blocks."""
        self.take_claim().mend(EVENTS)
        self.last_event = last_number(self.read_back(EVENTS), self.conversation)

    def add_event(self, event: AnyEvent) -> int:
        with self.lock:
            number, at = self.last_event + 1, round(self.world.now() * 1e3) / 1e3
            self.add(EVENTS, Record(FORMAT_VERSION, number, at, "event", event))
            self.last_event = number
        return number

    def put_blob(self, key: str, data: bytes) -> None:
        """Queues a blob. It is stored with the next line, which names it."""
        with self.lock:
            self._blobs[key] = self.secrets.remove(data)

    def keep_attachment(self, key: str, data: bytes) -> None:
        with self.lock:
            if key not in self.attachments:
                self.attachments.add(key)
                self._blobs[key] = data

    def attachment(self, key: str) -> bytes | None:
        """Reads an attachment's blob, and notes that it need not be stored again. It blocks."""
        if (data := self.blob(key)) is not None:
            self.attachments.add(key)
        return data

    def blob(self, key: str) -> bytes | None:
        """Reads a blob, which may still be queued. It blocks."""
        return self._blobs.get(key) or self.store.blob(self.conversation, key)

    async def read(self, function: Callable[[], T]) -> T:
        """Calls a function that reads the store, off the loop. An outage is waited out as for a write."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + OUTAGE_PATIENCE
        while True:
            try:
                return await on_store_thread(function)
            except StoreUnreachable as failure:
                if loop.time() >= deadline or self.closed:
                    self._trouble(str(failure))
                    raise
            await asyncio.sleep(_RETRY_AFTER)

    def unsaved(self) -> list[Line]:
        with self.lock:
            return list(self._lines)

    def has_unsaved(self, log: str) -> bool:
        return any(line.log == log for line in self.unsaved())

    @property
    def is_saved(self) -> bool:
        return self.stored == self.added and not self._taken

    def saved(self) -> Future[None] | None:
        """Gives a future for when all so far is stored under a claim that holds, or None if it is now."""
        if self.is_saved and self.holds_claim:
            return None
        loop = self.loop = asyncio.get_running_loop()
        promise: Promise[None] = Promise(loop)
        self._waiters.append((self.added + self._takes_stored + len(self._taken), promise))
        if len(self._waiters) == 1 or self._timer:
            self._submit()
        return promise

    def flush(self) -> None:
        """Stores what is queued, from any thread. It blocks, and raises what the store does."""
        if self.claim is None or self._process != this_process():
            return
        self._mark_ready()
        if not self.is_saved or (self.holds_claim and self._ready.standing != self._standing_stored):
            (failure,) = self.committer.write([self])
            if failure := failure or self.failure:
                raise failure

    def close(self, instead: Callable[[TranscriptError], None] | None = None) -> None:
        """Flushes and releases the claim, and blocks. If the store refuses, `instead` may write less."""
        if self.closed or self._process != this_process():
            return
        try:
            self.flush()
        except TranscriptError as error:
            with self.writing:  # from now on no retry can add its lines after those that `instead` writes
                self.failure = error
            logger.error("The last records of {} were not written: {}", self.conversation, error)
            if instead and self.holds_claim and not isinstance(error, ClaimLost | StoreUnreachable):
                instead(error)
        finally:
            self.closed = True
            if self.claim:
                self.is_left_due = self.claim.release()

    def mark_blocked(self) -> None:
        """Has listings show a conversation whose logs cannot be read as blocked. It blocks the thread."""
        if self.claim:
            retry_at = self.world.now() + UNREADABLE_RETRY
            self.store.append([Batch(self.claim, (), standing=Standing("blocked", retry_at))])

    # For the committer

    def batch(self) -> Batch | None:
        with self.lock:
            added, takes, blobs, standing, spent = self._ready
            lines, taken = self._lines[: added - self.stored], self._taken[: takes - self._takes_stored]
            is_changed = (standing, spent) != (self._standing_stored, self.spend_stored)
            if self.failure or self.claim is None:
                return None
            if self.claim.held and not (lines or taken or blobs or is_changed):  # a write also renews a claim
                return None
            return Batch(self.claim, lines, dict(blobs), standing, taken, spent)

    def forget(self, batch: Batch) -> None:
        with self.lock:
            del self._lines[: len(batch.lines)]
            del self._taken[: len(batch.taken)]
            self.stored += len(batch.lines)
            self._takes_stored += len(batch.taken)
            self.spend_stored, self._standing_stored = batch.spent, batch.standing
            for blobs in (self._blobs, self._ready.blobs):
                for key, data in batch.blobs.items():
                    if blobs.get(key) is data:
                        del blobs[key]

    def report(self, failure: TranscriptError | None) -> None:
        """Takes the outcome of a write, on the writer's loop, and tells those who wait for it."""
        assert self.loop is not None
        failure = failure or self.failure
        if isinstance(failure, StoreUnreachable) and not self.closed:
            now = self.loop.time()
            self._away_since = now if self._away_since is None else self._away_since
            if now - self._away_since < OUTAGE_PATIENCE:
                self._timer = self._timer or self.loop.call_later(
                    _RETRY_AFTER, self._submit, context=Context()
                )
                return
            self._trouble(str(failure))
        elif isinstance(failure, ClaimLost) and not self.closed:
            self.lost = True
            self._trouble(str(failure))
        self._away_since = None
        if self.on_stored:
            self.on_stored(self.stored)
        waiters, self._waiters = self._waiters, []
        for count, promise in waiters:
            if failure:
                promise.fail(failure)
            elif count <= self.stored + self._takes_stored:
                promise.resolve(None)
            else:
                self._waiters.append((count, promise))
        if self._waiters:
            self._submit()

    def _submit(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._mark_ready()
        self.committer.submit(self)

    def _mark_ready(self) -> None:
        """Marks how far a batch may go, so that no crash parts a record from the event of the same step."""
        with self.lock:
            asking_since = min(self.asking_since.values(), default=None)
            standing = self.root.standing(self.world.now(), asking_since) if self.root else None
            takes = self._takes_stored + len(self._taken)
            self._ready = _Ready(self.added, takes, dict(self._blobs), standing, self.spent)

    def lose_claim(self) -> None:
        self.lost = True
        if self.loop:
            call_on(
                self.loop, self._trouble, f"another writer has taken the conversation {self.conversation!r}"
            )

    def _trouble(self, detail: str) -> None:
        if self.on_trouble:
            self.on_trouble(detail)
