"""Timers: one that keeps nothing alive, and one that can be paused."""

import asyncio
from collections.abc import Callable
from contextvars import Context

from retinue.system.future import call_on


def timer_at(
    loop: asyncio.AbstractEventLoop, when: float, callback: Callable[[], object]
) -> asyncio.TimerHandle:
    """A cancelled timer stays in the loop's heap with its context, so that must not hold the run."""
    return loop.call_at(when, callback, context=Context())


class Countdown:
    """It stands still inside `with countdown:`, which any thread may enter."""

    __slots__ = ("_due", "_loop", "_on_expiry", "_paused_at", "_pauses", "_timer")

    def __init__(
        self, loop: asyncio.AbstractEventLoop, seconds: float, on_expiry: Callable[[], None]
    ) -> None:
        self._loop, self._due = loop, loop.time() + seconds
        self._on_expiry: Callable[[], None] | None = on_expiry
        self._pauses, self._paused_at = 0, 0.0
        self._timer: asyncio.TimerHandle | None = timer_at(loop, self._due, self._check)

    def __enter__(self) -> None:
        call_on(self._loop, self._pause)

    def __exit__(self, *_: object) -> None:
        call_on(self._loop, self._resume)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._on_expiry = self._timer = None

    def _pause(self) -> None:
        self._pauses += 1
        if self._pauses == 1:
            self._paused_at = self._loop.time()

    def _resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            self._due += self._loop.time() - self._paused_at
            if self._on_expiry and self._timer is None:
                self._timer = timer_at(self._loop, self._due, self._check)

    def _check(self) -> None:
        """A pause leaves the timer alone, so it may fire early."""
        fired, self._timer = self._timer, None
        if self._pauses or fired is None or self._on_expiry is None:
            return
        if fired.when() < self._due:
            self._timer = timer_at(self._loop, self._due, self._check)
        else:
            self._on_expiry()
            self.cancel()
