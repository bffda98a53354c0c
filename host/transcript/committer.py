"""The thread that writes for many conversations at once."""

import asyncio
import contextlib
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextvars import Context
from typing import Protocol

from retinue.protocol.text import describe
from retinue.stores.base import Batch, Logs, TranscriptError
from retinue.system.world import world_of

_STUCK_AFTER = 0.25


class Writer(Protocol):
    """A conversation's records on their way to the store. `writing` is held while the store has some."""

    writing: threading.Lock
    loop: asyncio.AbstractEventLoop | None

    def batch(self) -> Batch | None: ...
    def forget(self, batch: Batch) -> None: ...
    def report(self, failure: TranscriptError | None) -> None: ...


class Committer:
    """Gives a store the batches of all its writers together, so that they share a sync or a round trip.

    If the store is stuck on some, a further thread takes over the rest.
    """

    def __init__(self, store: Logs) -> None:
        self.store = store
        self._due: dict[Writer, None] = {}
        self._in_hand: set[Writer] = set()
        self._threads = self._rounds = 0
        self._watched = False
        self._lock = threading.Lock()

    def submit(self, writer: Writer) -> None:
        """Queues a writer whose records are ready. It is called on the writer's loop."""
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
        """Gives a thread the writers that are due. A thread that is given none ends."""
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
