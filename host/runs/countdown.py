"""Time that can be paused: a deadline, and a run's working time."""

import asyncio
import weakref
from collections.abc import Callable
from contextvars import Context

from msgspec import Struct


class Countdown(Struct, eq=False):
    """A deadline that stands still inside `with countdown:`, which counts as `paused`. Used on its loop."""

    _loop: asyncio.AbstractEventLoop
    _due: float = 0.0
    _paused: float = 0.0
    _paused_at: float = 0.0
    _pauses: int = 0
    _on_expiry: Callable[[], object] | None = None
    _alarm: "_Alarm | None" = None

    def start(self, seconds: float, on_expiry: Callable[[], object]) -> "Countdown":
        if self._alarm:
            self.cancel()
        self._on_expiry = on_expiry
        self.postpone(seconds)
        self._arm(seconds)
        return self

    def postpone(self, seconds: float) -> None:
        """Lets it expire no sooner than this long from now."""
        self._due = (self._paused_at if self._pauses else self._loop.time()) + seconds

    def cancel(self) -> None:
        if self._alarm:
            self._alarm.leave(self)
        self._on_expiry = self._alarm = None

    @property
    def elapsed(self) -> float:
        """Reads a clock that stands still during pauses. Only the difference of two readings counts."""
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
            if self._on_expiry and not self._alarm:
                self._arm(self._due - self._loop.time())

    __enter__, __exit__ = pause, unpause

    def _arm(self, seconds: float) -> None:
        if (alarm := _ALARMS.get((id(self._loop), seconds))) is None:
            alarm = _Alarm(self._loop, seconds, self._due)
        self._alarm, alarm[self] = alarm, None

    def check(self, alarm: "_Alarm", rung_for: float) -> None:
        """Expires if it is due, and otherwise waits for the rest of its time."""
        if alarm is self._alarm and (on_expiry := self._on_expiry):
            self._alarm = None
            if self._pauses:
                return
            if rung_for < self._due:
                self._arm(self._due - self._loop.time())
            else:
                self._on_expiry = None
                on_expiry()


class _Alarm(dict[Countdown, None]):
    """Countdowns of one length share the timer of the first, since most are cancelled before it rings."""

    def __init__(self, loop: asyncio.AbstractEventLoop, seconds: float, due: float) -> None:
        self._loop, self._key, self._may_stop = loop, (id(loop), seconds), False
        # The timer outlasts most countdowns, so its context must not hold their runs.
        self._timer: asyncio.TimerHandle | None = loop.call_at(due, self._ring, due, context=Context())
        _ALARMS[self._key] = self

    def leave(self, countdown: Countdown) -> None:
        """An unused timer ends at the loop's next turn, since another countdown may join in this one."""
        del self[countdown]
        if not (self or self._may_stop or self._loop.is_closed()):
            self._may_stop = True
            self._loop.call_soon(self._stop_if_unused, context=Context())

    def _stop_if_unused(self) -> None:
        self._may_stop = False
        if not self:
            self._stop()

    def _stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            del _ALARMS[self._key]

    def _ring(self, due: float) -> None:
        self._stop()
        for countdown in self:
            asyncio.get_running_loop().call_soon(countdown.check, self, due)


_ALARMS = weakref.WeakValueDictionary[tuple[int, float], _Alarm]()  # by event loop and length
