"""A timer that can be set again and again. Used on its own loop."""

import asyncio
from collections.abc import Callable
from contextvars import Context

from retinue.system.world import world_of

_LOOK_EVERY = 30.0


class Alarm:
    """A timer that rings outside the context of whoever set it, so that it keeps no run in memory."""

    __slots__ = ("_is_closed", "_loop", "_timer")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._is_closed = loop, False
        self._timer: asyncio.TimerHandle | None = None

    def set(self, seconds: float, ring: Callable[[], object]) -> None:
        """Replaces what it was set to, unless it has been closed."""
        self.cancel()
        if not self._is_closed:
            self._timer = self._loop.call_later(seconds, ring, context=Context())

    def set_at(self, time: float, ring: Callable[[], object]) -> None:
        """Sets it to a time in seconds since the epoch."""
        left, step = time - world_of(self._loop).now(), longest_wait(self._loop)
        self.set(min(left, step), ring if left <= step else lambda: self.set_at(time, ring))

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def close(self) -> None:
        self._is_closed = True
        self.cancel()


def longest_wait(loop: asyncio.AbstractEventLoop) -> float:
    """Gives how long to trust the loop's clock for a time of day. It stands still while a machine sleeps."""
    return world_of(loop).poll_after(_LOOK_EVERY)
