"""What all who share a backend learn from its 429s: to pause together, and to send fewer at once."""

import asyncio
import math

from retinue.runs.gate import Gate

_SUCCESSES_PER_STEP = 4  # in multiples of the limit: each step up may cost everyone another pause


class Throttle:
    """Lives only while requests to its backend are under way, so a backend needs no state of its own."""

    __slots__ = (
        "_gate",
        "_in_flight",
        "_key",
        "_loop",
        "_paused_until",
        "_pauses_in_vain",
        "_users",
        "successes",
    )

    def __init__(self, loop: asyncio.AbstractEventLoop, key: tuple[int, int]) -> None:
        self._loop, self._key = loop, key
        self._gate = Gate(math.inf)
        self._paused_until = -math.inf
        self._users = self._pauses_in_vain = self._in_flight = self.successes = 0

    @staticmethod
    def join(loop: asyncio.AbstractEventLoop, backend: object) -> "Throttle":
        key = (id(loop), id(backend))
        throttle = _THROTTLES.get(key) or _THROTTLES.setdefault(key, Throttle(loop, key))
        throttle._users += 1
        return throttle

    def part(self) -> None:
        self._users -= 1
        if not self._users:
            del _THROTTLES[self._key]

    def try_enter(self, tree: Gate | None) -> bool:
        """The usual case, with no limit of either kind."""
        if tree or self._gate.limit != math.inf:
            return False
        self._gate.inside += 1
        self._in_flight += 1
        return True

    async def enter(self, tree: Gate | None) -> None:
        """The tree's place is taken last, and given back if a 429 came meanwhile: it is held only to send."""
        while True:
            await self._gate.enter()
            try:
                while (pause := self._paused_until - self._loop.time()) > 0:
                    await asyncio.sleep(pause)
                if tree:
                    await tree.enter()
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
        self._pauses_in_vain = 0
        self._gate.limit += 1 / (self._gate.limit * _SUCCESSES_PER_STEP)

    def refused(self, pause: float, sent_at: float, max_retries: int) -> bool:
        """Called while the request still counts as in flight. False once the backend has refused everyone
        after so many pauses that waiting in turn, however many are waiting, would be for nothing.
        """
        self._gate.limit = max(1, min(self._gate.limit, self._in_flight - 1))
        if sent_at >= self._paused_until:
            self._pauses_in_vain += 1
        if self._pauses_in_vain > max_retries:
            return False
        self._paused_until = max(self._paused_until, self._loop.time() + pause)
        return True


_THROTTLES: dict[tuple[int, int], Throttle] = {}
