"""Timers: one that keeps nothing alive, and one that can be paused."""

import asyncio
from collections.abc import Callable
from contextvars import Context


def timer_at(
    loop: asyncio.AbstractEventLoop, when: float, callback: Callable[[], object]
) -> asyncio.TimerHandle:
    """A cancelled timer stays in the loop's heap with its context, so that must not hold the run."""
    return loop.call_at(when, callback, context=Context())


class Countdown:
    __slots__ = ("_left", "_on_expiry", "_pauses", "_timer", "loop")

    def __init__(
        self, loop: asyncio.AbstractEventLoop, seconds: float, on_expiry: Callable[[], None]
    ) -> None:
        self.loop, self._left, self._pauses = loop, seconds, 0
        self._on_expiry: Callable[[], None] | None = on_expiry
        self._timer = timer_at(loop, loop.time() + seconds, on_expiry)

    def pause(self) -> None:
        self._pauses += 1
        if self._pauses == 1:
            self._left = self._timer.when() - self.loop.time()
            self._timer.cancel()

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses and self._on_expiry:
            self._timer = timer_at(self.loop, self.loop.time() + self._left, self._on_expiry)

    def cancel(self) -> None:
        self._on_expiry = None
        self._timer.cancel()
