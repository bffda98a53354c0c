"""Everyone who reads one conversation's events, in this process or another. Used on the host's loop."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, Callable
from contextvars import Context

from retinue.hosting.conversations.events import NEWS, Reader, Readers, as_signals
from retinue.hosting.conversations.recording import Placed
from retinue.hosting.conversations.signals import GONE, HELLO, READING, Signals
from retinue.hosting.conversations.stored import StoredConversation
from retinue.protocol import AnyEvent
from retinue.system.future import call_on

# A holder hears of a new reader a moment late, and tells it nothing of what it stores until then.
_LOOK_AGAIN_AFTER = (0.2, 1.0)


class Audience:
    """Passes events to readers: straight from the holder if that is here, and otherwise by signals."""

    def __init__(
        self,
        stored: StoredConversation,
        host_id: str,
        signals: Signals,
        loop: asyncio.AbstractEventLoop,
        is_held_here: Callable[[], bool],
    ) -> None:
        self._id, self._is_shared = stored.id, stored.store is not None
        self._name, self._is_announced = f"{host_id} {stored.owner!a}".encode()[:1000], False
        self._signals, self._loop, self._is_held_here = signals, loop, is_held_here
        self._readers = Readers(
            stored.logs, stored.id, stored.check_owner, lambda: call_on(loop, self.announce)
        )

    async def read(self, after: int) -> AsyncGenerator[AnyEvent, None]:
        try:
            async with contextlib.aclosing(self._readers.read(after)) as events:
                async for event in events:
                    yield event
        finally:
            call_on(self._loop, self._say_if_gone)

    def _say_if_gone(self) -> None:
        if self._is_announced and not self._readers:
            self._is_announced = False
            self._signals.send(self._id, GONE + self._name)

    def _say_it_is_read(self) -> None:
        self._is_announced = True
        self._signals.send(self._id, READING + self._name)

    @property
    def is_read_here(self) -> bool:
        return bool(self._readers)

    def has_anyone(self) -> bool:
        return bool(self._readers) or self._signals.is_read(self._id, self._name)

    def tell(self, events: list[Placed]) -> None:
        self._readers.tell(events)
        if self._is_shared and self._signals.is_read(self._id, self._name):
            self._signals.send_events(self._id, events, as_signals)

    def announce(self, *, again: bool = False) -> None:
        """Lets the holder know that there are readers in this process, if there are."""
        if self._readers and self._is_shared and (again or not (self._is_announced or self._is_held_here())):
            self._say_it_is_read()
            for seconds in _LOOK_AGAIN_AFTER:
                self._loop.call_later(seconds, self._look_again, context=Context())

    def _look_again(self) -> None:
        if not self._is_held_here():
            self.catch_up(math.inf)

    def catch_up(self, stored: float) -> None:
        """Has the readers fetch what another holder may have stored without their hearing of it."""
        self._readers.tell((), stored)

    def hear(self, signal: bytes) -> None:
        if signal.startswith(NEWS) and not self._is_held_here():
            self._readers.hear(signal)
        elif signal in (HELLO, GONE + self._name):  # an earlier one of that name may be the one that has gone
            self.announce(again=True)

    def poll(self, *, renew: bool) -> None:
        self.catch_up(math.inf)
        if renew and self._readers and not self._is_held_here():
            self._say_it_is_read()

    def readers_here(self) -> list[Reader]:
        return self._readers.listed()

    def close(self) -> None:
        self._readers.close()
