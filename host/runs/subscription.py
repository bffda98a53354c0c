"""One subscriber's bounded view of a run's events."""

import asyncio
import contextlib
import queue
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable

from loguru import logger

from retinue.protocol import AnyEvent, Missed, RunEnded
from retinue.system.future import Future, Promise
from retinue.system.world import world_of

_NAP = 0.5


class Feed:
    """Filled on the run's loop and emptied from anywhere. When it is full, the oldest event goes."""

    __slots__ = ("__weakref__", "_after_gap", "_events", "_last_seq", "cancelled", "wake")

    def __init__(self, buffer: int) -> None:
        if buffer < 1:
            raise ValueError(f"buffer must be at least 1, not {buffer!r}")
        self._events: deque[AnyEvent] = deque(maxlen=buffer)
        self._last_seq = 0
        self._after_gap: AnyEvent | None = None
        self.cancelled = False
        self.wake: Callable[[], None] | None = None

    def offer(self, event: AnyEvent) -> None:
        self._events.append(event)
        if wake := self.wake:
            wake()

    def take(self) -> AnyEvent | None:
        """The next event, or before it a notice of those that were dropped."""
        event, self._after_gap = self._after_gap, None
        if event is None:
            if not self._events:
                return None
            event = self._events.popleft()
            missed, self._last_seq = event.seq - self._last_seq - 1, event.seq
            if missed:
                self._after_gap = event
                return Missed(missed, run_id=event.run_id, seq=event.seq - 1)
        return event

    def is_empty(self) -> bool:
        return not self._events and self._after_gap is None


class EventIterator:
    """Subscribed from the moment it is made until it is dropped. A cancelled read loses nothing."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._ended = False

    def __aiter__(self) -> AsyncIterator[AnyEvent]:
        return self

    async def __anext__(self) -> AnyEvent:
        if self._ended:
            raise StopAsyncIteration
        while (event := self._feed.take()) is None:
            await self._arrival()
        self._ended = type(event) is RunEnded
        return event

    async def _arrival(self) -> None:
        arrival: Promise[None] = Promise(None)
        self._feed.wake = lambda: arrival.resolve(None)
        try:
            if self._feed.is_empty():  # the run's thread may have added one before `wake` was set
                await arrival
        finally:
            self._feed.wake = None

    def __del__(self) -> None:
        self._feed.cancelled = True


class Subscription:
    """Calls back on a thread that lives only while there are events, so a slow callback delays nobody.

    `done` resolves after the terminal event's callback, or on `cancel`.
    """

    def __init__(
        self, feed: Feed, callback: Callable[[AnyEvent], object], loop: asyncio.AbstractEventLoop
    ) -> None:
        self._feed, self._callback, self._world = feed, callback, world_of(loop)
        self._working = threading.Lock()  # never waited for: it only says whether a worker is on
        self._napping = False
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._done: Promise[None] = Promise(loop)
        feed.wake = self._wake

    @property
    def done(self) -> Future[None]:
        return self._done

    def cancel(self) -> None:
        self._feed.cancelled = True
        self._feed.wake = None
        self._bell.put(None)
        self._done.resolve(None)

    def _wake(self) -> None:
        if self._working.acquire(blocking=False):
            self._world.start_thread(self._work)
        elif self._napping:
            self._napping = False
            self._bell.put(None)

    def _nap(self) -> None:
        """Starting a thread holds up the event loop, so a worker waits a little for the next event."""
        if asyncio._get_running_loop() is None:  # the simulator runs workers on its loop
            self._napping = True
            if self._feed.is_empty() and not self._feed.cancelled:
                with contextlib.suppress(queue.Empty):
                    self._bell.get(timeout=_NAP)
            self._napping = False

    def _work(self) -> None:
        feed = self._feed
        while True:
            while not feed.cancelled and (event := feed.take()) is not None:
                try:
                    self._callback(event)
                except BaseException:
                    logger.exception("An event subscriber raised")
                if type(event) is RunEnded:
                    self.cancel()
            self._nap()
            if not (feed.is_empty() or feed.cancelled):
                continue
            self._working.release()
            if feed.cancelled or feed.is_empty() or not self._working.acquire(blocking=False):
                return
