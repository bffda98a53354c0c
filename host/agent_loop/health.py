"""What the requests so far have shown of a backend, kept for as long as the backend lives."""

import asyncio
import math
import weakref

_PROBE_SECONDS = 30.0


class Health:
    """`failures` counts the attempts in a row, by any run, that found the backend down."""

    __slots__ = ("_probe_at", "failures", "has_answered", "has_price")

    def __init__(self) -> None:
        self.has_answered = self.has_price = False
        self.failures = 0
        self._probe_at = -math.inf

    @staticmethod
    def of(backend: object, loop: asyncio.AbstractEventLoop) -> "Health":
        """It is found by identity, since an application's backend need not be hashable."""
        if (health := _HEALTH.get(key := id(backend))) is None:
            health = _HEALTH[key] = Health()
            try:
                weakref.finalize(backend, _HEALTH.pop, key, None)
            except TypeError:  # It takes no weak reference, so it is kept, and its id with it.
                weakref.finalize(loop, lambda kept: _HEALTH.pop(key, None), backend)
        return health

    def answered(self) -> None:
        self.has_answered, self.failures = True, 0

    def failed(self, now: float) -> None:
        self.failures += 1
        self._probe_at = now + _PROBE_SECONDS

    def take_probe(self, now: float) -> bool:
        """Whether it is time to try a backend that is down. Only one request is told so."""
        if is_due := now >= self._probe_at:
            self._probe_at = now + _PROBE_SECONDS
        return is_due


_HEALTH: dict[int, Health] = {}
