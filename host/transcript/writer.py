"""Writing a conversation to its store: in order, in batches, and off the event loop."""

import asyncio
import contextlib
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import TypeVar

from loguru import logger

from retinue.protocol import AnyEvent
from retinue.protocol.records import FORMAT_VERSION, Record
from retinue.protocol.text import describe
from retinue.stores.base import (
    EVENTS,
    Batch,
    Claim,
    ClaimLost,
    Line,
    Store,
    StoreUnreachable,
    TranscriptError,
)
from retinue.system.future import Future, Promise, call_on, running_loop
from retinue.system.threads import thread_future
from retinue.system.world import current_world, this_process, world_of
from retinue.transcript.reading import encode, read_records
from retinue.transcript.secrets import Secrets

LINGER = 0.01  # what nobody waits for is written this much later, with whatever has joined it
OUTAGE_PATIENCE = 30.0
_RETRY_AFTER = 0.5
_STUCK_AFTER = 0.25

T = TypeVar("T")


class Writer:
    """The one writer of a conversation. What fails to be stored is kept, so a transcript never has a gap."""

    def __init__(self, scribe: "Scribe", conversation: str) -> None:
        self.scribe, self.store, self.conversation = scribe, scribe.store, conversation
        self.secrets = Secrets()
        self.lock = threading.RLock()  # an application's own records may come from any thread
        self.writing = threading.Lock()  # held while the store has a batch of its lines
        self.claim: Claim | None = None
        self.closed = self.lost = False
        self.unfinished: bool | None = None
        self.on_trouble: Callable[[str], object] | None = None  # the claim is lost, or the store stays away
        self.on_stored: Callable[[int], None] | None = None
        self.loop: asyncio.AbstractEventLoop | None = None
        self.added = self.stored = 0  # lines, over its whole life
        self.last_event = 0
        self._lines: list[Line] = []
        self._ready: tuple[int, bool | None] = (0, None)  # `added` and `unfinished`, where a batch may end
        self._blobs: dict[str, bytes] = {}
        self._waiters: list[tuple[int, Promise[None]]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._away_since: float | None = None
        self._process = this_process()

    def take_claim(self) -> Claim:
        """It blocks."""
        if self.claim is None:
            self.claim = self.store.claim(self.conversation, self._claim_lost)
        return self.claim

    @property
    def holds_claim(self) -> bool:
        return self.claim is not None and self.claim.held

    def add(self, log: str, number: int, data: bytes) -> None:
        with self.lock:
            self._lines.append(Line(log, number, self.secrets.remove(data)))
            self.added += 1
        if self._timer is None and (loop := running_loop()):
            self.loop = loop
            self._timer = loop.call_later(LINGER, self._submit, context=Context())

    def find_last_event(self) -> None:
        """It blocks."""
        self.take_claim().mend(EVENTS)
        for record in read_records(
            itertools.islice(self.store.read_back(self.conversation, EVENTS), 1), "the events"
        ):
            self.last_event = record.id

    def add_event(self, event: AnyEvent) -> int:
        with self.lock:
            record = Record(
                FORMAT_VERSION, self.last_event + 1, round(current_world().now(), 3), "event", event
            )
            self.add(EVENTS, record.id, encode(record))
            self.last_event = record.id
        return record.id

    def put_blob(self, key: str, data: bytes) -> None:
        """It is stored with the next line, which names it."""
        with self.lock:
            self._blobs[key] = self.secrets.remove(data)

    def blob(self, key: str) -> bytes | None:
        """It blocks."""
        return self._blobs.get(key) or self.store.blob(self.conversation, key)

    async def read(self, function: Callable[[], T]) -> T:
        """Call a function that reads the store, off the loop. An outage is waited out as for a write."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + OUTAGE_PATIENCE
        while True:
            try:
                return await thread_future(function, "store")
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

    def saved(self) -> Future[None] | None:
        """On a loop: resolves once all so far is stored under a claim that holds. None if that is so now."""
        if self.stored == self.added and self.holds_claim:
            return None
        loop = self.loop = asyncio.get_running_loop()
        promise: Promise[None] = Promise(loop)
        self._waiters.append((self.added, promise))
        if len(self._waiters) == 1 or self._timer:
            self._submit()
        return promise

    def flush(self) -> None:
        """From any thread. It blocks, and raises what the store does."""
        if self._lines and self.claim and self._process == this_process():
            self._mark_ready()
            (failure,) = self.scribe.write([self])
            if failure:
                raise failure

    def close(self) -> None:
        """It blocks. What cannot be written now is lost, as in a crash."""
        if self.closed or self._process != this_process():
            return
        try:
            self.flush()
        except TranscriptError as error:
            logger.error("The last records of {} were not written: {}", self.conversation, error)
        finally:
            self.closed = True
            if self.claim:
                self.claim.release()

    # For the scribe

    def batch(self) -> Batch | None:
        with self.lock:
            if self.claim is None:
                return None
            added, unfinished = self._ready
            return Batch(self.claim, self._lines[: added - self.stored], dict(self._blobs), unfinished)

    def forget(self, batch: Batch) -> None:
        with self.lock:
            del self._lines[: len(batch.lines)]
            self.stored += len(batch.lines)
            for key, data in batch.blobs.items():
                if self._blobs.get(key) is data:
                    del self._blobs[key]

    def report(self, failure: TranscriptError | None) -> None:
        """On its loop, after a write."""
        assert self.loop is not None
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
            elif count <= self.stored:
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
        self.scribe.submit(self)

    def _mark_ready(self) -> None:
        """What one step of the loop adds, such as a record and its event, no crash may part."""
        with self.lock:
            self._ready = (self.added, self.unfinished)

    def _claim_lost(self) -> None:
        self.lost = True
        if self.loop:
            call_on(
                self.loop, self._trouble, f"another writer has taken the conversation {self.conversation!r}"
            )

    def _trouble(self, detail: str) -> None:
        if self.on_trouble:
            self.on_trouble(detail)


class Scribe:
    """Gives a store the batches of all its writers together, so that they share a sync or a round trip.

    If the store is stuck on some, a further thread takes over the rest.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._due: dict[Writer, None] = {}
        self._in_hand: set[Writer] = set()
        self._threads = self._rounds = 0
        self._watched = False
        self._lock = threading.Lock()

    def submit(self, writer: Writer) -> None:
        """On the writer's loop."""
        assert writer.loop is not None
        with self._lock:
            self._due[writer] = None
            idle = not self._threads
        if idle:
            self._add_thread(writer.loop)
        elif not self._watched:
            self._watch(writer.loop, -1)

    def _watch(self, loop: asyncio.AbstractEventLoop, rounds: int) -> None:
        with self._lock:
            self._watched = any(writer not in self._in_hand for writer in self._due)
        if self._watched:
            if rounds == self._rounds:
                self._add_thread(loop)
            loop.call_later(_STUCK_AFTER, self._watch, loop, self._rounds, context=Context())

    def _add_thread(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            self._threads += 1
        Context().run(world_of(loop).start_thread, self._work, "store")

    def write(self, writers: Sequence[Writer]) -> list[TranscriptError | None]:
        with contextlib.ExitStack() as locks:
            for writer in writers:
                locks.enter_context(writer.writing)
            batches = {writer: batch for writer in writers if (batch := writer.batch())}
            failures: dict[Writer, TranscriptError | None]
            try:
                failures = dict(zip(batches, self.store.append(list(batches.values())), strict=True))
            except Exception as error:  # a store of the application's may raise anything
                whole = error if isinstance(error, TranscriptError) else TranscriptError(describe(error))
                failures = dict.fromkeys(batches, whole)
            for writer, batch in batches.items():
                if failures[writer] is None:
                    writer.forget(batch)
        return [failures.get(writer) for writer in writers]

    def _next(self, done: Sequence[Writer]) -> list[Writer]:
        """A thread that is given none ends."""
        with self._lock:
            self._in_hand.difference_update(done)
            writers = [writer for writer in self._due if writer not in self._in_hand]
            for writer in writers:
                del self._due[writer]
            self._in_hand.update(writers)
            self._rounds += 1
            self._threads -= not writers
        return writers

    def _work(self) -> None:
        writers: list[Writer] = []
        while writers := self._next(writers):
            by_loop = defaultdict(list)
            for writer, failure in zip(writers, self.write(writers), strict=True):
                by_loop[writer.loop].append((writer, failure))
            for loop, outcomes in by_loop.items():
                assert loop is not None
                with contextlib.suppress(RuntimeError):  # the loop is closed
                    loop.call_soon_threadsafe(_report, outcomes)


def _report(outcomes: list[tuple[Writer, TranscriptError | None]]) -> None:
    for writer, failure in outcomes:
        writer.report(failure)
