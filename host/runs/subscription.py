"""One subscriber's bounded view of a run's events. It is filled and woken on the run's loop."""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import AsyncIterator, Callable

from loguru import logger

from retinue.protocol import AnyEvent, Missed, RunEnded
from retinue.protocol.limits import check_count
from retinue.runs.stream import Listener, Stream
from retinue.system.future import Future, Promise, call_on
from retinue.system.world import world_of

_CALLS_PER_TURN = 256  # then the thread goes to the next subscriber


def listen_on(loop: asyncio.AbstractEventLoop, stream: Stream, listener: Listener) -> None:
    """Adds a listener from any thread. A stream that has ended is read here, since its loop may be gone."""
    if stream.last is not None or not call_on(loop, stream.listen, listener):
        stream.listen(listener)


class Feed:
    """A queue that the run's loop fills and one reader empties. When it is full, the oldest event goes."""

    def __init__(self, buffer: int, loop: asyncio.AbstractEventLoop, stream: Stream) -> None:
        check_count(buffer, "buffer")
        self.loop, self._stream = loop, stream
        self._events: deque[AnyEvent] = deque(maxlen=buffer)
        self._last_seq = 0
        self._after_gap: AnyEvent | None = None
        self._wake: Callable[[], object] | None = None
        listen_on(loop, stream, self._offer)

    def _offer(self, event: AnyEvent) -> None:
        self._events.append(event)
        if wake := self._wake:
            self._wake = None
            wake()

    def take(self) -> AnyEvent | None:
        """Gives the next event, or before it a notice of those that were dropped."""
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

    def when_ready(self, wake: Callable[[], object]) -> None:
        """Calls `wake` once, when there is something to take."""

        def arrange() -> None:
            if self._events or self._after_gap:
                wake()
            else:
                self._wake = wake

        if self._events or not call_on(self.loop, arrange):
            arrange()

    def cancel(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self.loop.call_soon_threadsafe(self._stream.unlisten, self._offer)


class EventIterator:
    """An iterator, subscribed from when it is made until it is dropped. A cancelled read loses nothing."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._ended = False

    def __aiter__(self) -> AsyncIterator[AnyEvent]:
        return self

    async def __anext__(self) -> AnyEvent:
        if self._ended:
            raise StopAsyncIteration
        while (event := self._feed.take()) is None:
            arrival: Promise[None] = Promise(None)
            self._feed.when_ready(functools.partial(arrival.resolve, None))
            await arrival
        self._ended = type(event) is RunEnded
        return event

    def __del__(self) -> None:
        if not self._ended:
            self._feed.cancel()


class Subscription:
    """Calls back on one of a few shared threads. If slow callbacks hold them all, another is added.

    `done` resolves after the terminal event's callback, or on `cancel`.
    """

    def __init__(self, feed: Feed, callback: Callable[[AnyEvent], object]) -> None:
        self._feed, self._callback = feed, callback
        self._done: Promise[None] = Promise(feed.loop)
        feed.when_ready(self._wake)

    @property
    def done(self) -> Future[None]:
        return self._done

    def cancel(self) -> None:
        self._done.resolve(None)
        self._feed.cancel()

    def _wake(self) -> None:
        world_of(self._feed.loop).start_thread(self._work, "subscribers")

    def _work(self) -> None:
        for _ in range(_CALLS_PER_TURN):
            if self._done.done() or (event := self._feed.take()) is None:
                break
            try:
                self._callback(event)
            except BaseException:
                logger.exception("An event subscriber raised")
            if type(event) is RunEnded:
                self._done.resolve(None)
        if not self._done.done():
            self._feed.when_ready(self._wake)
