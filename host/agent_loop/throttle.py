"""What all who share a backend learn from its 429s: to pause together, and to send fewer at once."""

import asyncio
import math

from retinue.runs.gate import Gate

_SUCCESSES_PER_STEP = 4  # in multiples of the limit: each step up may cost everyone another pause
_PATIENCE = 120.0  # seconds: it must outlast a quota by the minute


class Throttle:
    """Lives only while requests to its backend are under way, so a backend needs no state of its own."""

    __slots__ = (
        "_gate",
        "_in_flight",
        "_key",
        "_loop",
        "_most",
        "_paused_until",
        "_refusing_since",
        "_users",
        "pauses_in_vain",
        "progress_at",
        "successes",
    )

    def __init__(self, loop: asyncio.AbstractEventLoop, key: tuple[int, int], most: float) -> None:
        self._loop, self._key = loop, key
        self._gate, self._most = Gate(most), most
        self._paused_until = self._refusing_since = self.progress_at = -math.inf
        self._users = self.pauses_in_vain = self._in_flight = self.successes = 0

    @staticmethod
    def join(loop: asyncio.AbstractEventLoop, backend: object) -> "Throttle":
        key = (id(loop), id(backend))
        if (throttle := _THROTTLES.get(key)) is None:
            throttle = _THROTTLES[key] = Throttle(loop, key, getattr(backend, "max_connections", math.inf))
        throttle._users += 1
        return throttle

    def part(self) -> None:
        self._users -= 1
        if not self._users:
            del _THROTTLES[self._key]

    def try_enter(self, tree: Gate | None) -> bool:
        """Takes a place if that needs no wait, which is the usual case."""
        if tree or self._paused_until > self._loop.time() or not self._gate.try_enter():
            return False
        self._in_flight += 1
        return True

    async def enter(self, tree: Gate | None, party: object) -> None:
        """The tree's place is taken last, and given back if a 429 came meanwhile: it is held only to send."""
        while True:
            await self._gate.enter(party)
            try:
                while (pause := self._paused_until - self._loop.time()) > 0:
                    await asyncio.sleep(pause)
                if tree:
                    await tree.enter(party)
            except BaseException:
                self._gate.leave()
                raise
            self._in_flight += 1
            if self._in_flight <= self._gate.limit and self._paused_until <= self._loop.time():
                return
            self.leave(tree)

    def leave(self, tree: Gate | None) -> None:
        self._in_flight -= 1
        self._gate.leave()
        if tree:
            tree.leave()

    def succeeded(self) -> None:
        self.successes += 1
        self.pauses_in_vain = 0
        self.progress_at = self._loop.time()
        self._gate.limit = min(self._most, self._gate.limit + 1 / (self._gate.limit * _SUCCESSES_PER_STEP))

    def refused(self, sent_at: float) -> None:
        """Called while the request still counts as in flight."""
        self._gate.limit = max(1, min(self._gate.limit, self._in_flight - 1))
        if not self.pauses_in_vain:
            self._refusing_since = sent_at
        if sent_at >= self._paused_until or not self.pauses_in_vain:
            self.pauses_in_vain += 1

    def is_hopeless(self, max_retries: int) -> bool:
        """Whether 429s have gone on so long that each waiter's further tries would only add hours."""
        return self.pauses_in_vain > max_retries and self._loop.time() - self._refusing_since > _PATIENCE

    def pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, self._loop.time() + seconds)


_THROTTLES: dict[tuple[int, int], Throttle] = {}
