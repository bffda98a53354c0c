"""Holding a run to `max_seconds`, also across restarts."""

from collections.abc import Callable

from retinue.runs.cancel_scope import Stop
from retinue.runs.countdown import Countdown

# The time is recorded this many times on the way to the limit, so a crash forgets only that share of it.
_STEPS = 20
_LONGEST_STEP = 10.0


class WorkingTime:
    def __init__(
        self, clock: Countdown, record: Callable[[float], None], stop: Callable[[Stop], None]
    ) -> None:
        self._clock, self._record, self._stop = clock, record, stop
        self._zero, self._before, self._most = clock.elapsed, 0.0, 0.0

    @property
    def seconds(self) -> float:
        return round(self._before + self._clock.elapsed - self._zero, 6)

    def limit_to(self, most: float | None, before: float | None = None) -> None:
        self._before = self._before if before is None else before
        self._clock.cancel()
        if most:
            self._most = most
            self._wait()

    def _wait(self) -> None:
        if (left := self._most - self.seconds) > 1e-6:
            self._clock.start(min(left, self._most / _STEPS, _LONGEST_STEP), self._step)
        else:
            self._stop(Stop("timeout", f"it worked for {self._most:g} s, which is the limit"))

    def _step(self) -> None:
        self._record(self.seconds)
        self._wait()
