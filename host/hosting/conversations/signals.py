"""The signals that hosts send one another through their store. Any of them may be lost."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from contextvars import Context
from typing import Any

from loguru import logger

from retinue.stores.base import Store, TranscriptError
from retinue.system.future import Future, spawn
from retinue.system.threads import on_store_thread

# A reader says that it is there, so that events are signalled only while someone else reads them.
READING, GONE = b"reading ", b"gone "  # each is followed by the reader's name
HELLO = b"hello"  # from a host that has just begun to listen, and so knows of no reader
WANTED = b"wanted"  # to a holder that keeps the claim between runs; it is repeated, and has no poll
EVERYONE = "*"
READER_LASTS = 100.0


class Signals:
    """Sends signals, and calls `hear(conversation, signal)` for those that come. Used on the host's loop."""

    def __init__(
        self,
        store: Callable[[], Store],
        loop: Callable[[], asyncio.AbstractEventLoop],
        hear: Callable[[str, bytes], None],
    ) -> None:
        self._store, self._loop, self._hear = store, loop, hear
        self._listening: Future[None] | None = None
        self._stop: Callable[[], None] | None = None
        self._closed = False
        self._read_until: dict[str, dict[bytes, float]] = {}  # by conversation and reader
        self._plain: dict[tuple[str, bytes], None] = {}
        self._events: dict[str, tuple[list[Any], Callable[[Any], Iterable[bytes]]]] = {}
        self._sending: Future[None] | None = None

    def listening(self) -> Future[None]:
        """Resolves once this host listens, or has failed to. After a failure, the next call tries again."""
        if self._listening is None or (self._listening.done() and not (self._stop or self._closed)):
            self._listening = Context().run(spawn, self._loop(), self._listen)
        return self._listening

    async def _listen(self) -> None:
        loop = self._loop()

        def arrive(conversation: str, signal: bytes) -> None:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(self._arrive, conversation, signal, context=Context())

        try:
            self._stop = await on_store_thread(lambda: self._store().listen(arrive))
        except Exception as error:  # a lack of threads too: polling makes up for it
            logger.warning("Other hosts cannot be heard for now: {}", error)
        else:
            self.send(EVERYONE, HELLO)

    def _arrive(self, conversation: str, signal: bytes) -> None:
        if signal.startswith(READING):
            readers = self._read_until.setdefault(conversation, {})
            readers[signal.removeprefix(READING)] = self._loop().time() + READER_LASTS
        elif signal.startswith(GONE) and (readers := self._read_until.get(conversation, {})):
            readers.pop(signal.removeprefix(GONE), None)
            if not readers:
                del self._read_until[conversation]
        if not self._closed:
            self._hear(conversation, signal)

    def is_read(self, conversation: str, apart_from: bytes) -> bool:
        return any(name != apart_from for name in self._read_until.get(conversation, ()))

    def forget_old_readers(self) -> None:
        now = self._loop().time()
        self._read_until = {
            id: lasting
            for id, readers in self._read_until.items()
            if (lasting := {name: until for name, until in readers.items() if until > now})
        }

    def send(self, conversation: str, signal: bytes) -> None:
        self._plain.pop((conversation, signal), None)
        self._plain[conversation, signal] = None
        self._send_soon()

    def send_events(
        self, conversation: str, events: list[Any], pack: Callable[[Any], Iterable[bytes]]
    ) -> None:
        """Queues events for other processes. Those that gather while the store is busy go together."""
        self._events.setdefault(conversation, ([], pack))[0].extend(events)
        self._send_soon()

    def _send_soon(self) -> None:
        if not self._closed and self._sending is None:
            self._sending = Context().run(spawn, self._loop(), self._send_all)

    async def _send_all(self) -> None:
        await self.listening()
        while self._plain or self._events:
            signals = [
                *self._plain,
                *((id, signal) for id, (events, pack) in self._events.items() for signal in pack(events)),
            ]
            self._plain, self._events = {}, {}
            with contextlib.suppress(TranscriptError):
                await on_store_thread(self._store().signal, *signals)
        self._sending = None

    async def close(self) -> None:
        self._closed = True
        for pending in (self._sending, self._listening):
            if pending:
                await pending
        if self._stop:
            await on_store_thread(self._stop)
