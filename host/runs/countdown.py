"""Time that can be paused: a deadline, and a run's working time."""

import asyncio
from collections.abc import Callable
from contextvars import Context


class Countdown:
    """It stands still inside `with countdown:`, and counts that time in `paused`. Used on its own loop."""

    __slots__ = ("_due", "_loop", "_on_expiry", "_paused", "_paused_at", "_pauses", "_timer")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._due = self._paused = self._paused_at = 0.0
        self._pauses = 0
        self._on_expiry: Callable[[], object] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def start(self, seconds: float, on_expiry: Callable[[], object]) -> "Countdown":
        self.cancel()
        self._on_expiry = on_expiry
        self.postpone(seconds)
        self._arm()
        return self

    def postpone(self, seconds: float) -> None:
        """It expires no sooner than this long from now. Leaving the timer alone is far cheaper."""
        self._due = (self._paused_at if self._pauses else self._loop.time()) + seconds

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._on_expiry = self._timer = None

    @property
    def elapsed(self) -> float:
        """A clock that stands still during pauses. Only the difference of two readings means anything."""
        return self._loop.time() - self.paused

    @property
    def paused(self) -> float:
        return self._paused + (self._loop.time() - self._paused_at if self._pauses else 0)

    def pause(self) -> None:
        self._pauses += 1
        if self._pauses == 1:
            self._paused_at = self._loop.time()

    def unpause(self, *_: object) -> None:
        self._pauses -= 1
        if not self._pauses:
            pause = self._loop.time() - self._paused_at
            self._due, self._paused = self._due + pause, self._paused + pause
            if self._on_expiry and self._timer is None:
                self._arm()

    __enter__, __exit__ = pause, unpause

    def _arm(self) -> None:
        # A cancelled timer stays in the loop's heap with its context, so that must not hold the run.
        self._timer = self._loop.call_at(self._due, self._check, self._due, context=Context())

    def _check(self, armed_for: float) -> None:
        self._timer = None
        if self._pauses or (on_expiry := self._on_expiry) is None:
            return
        if armed_for < self._due:
            self._arm()
        else:
            self._on_expiry = None
            on_expiry()
