"""What the requests to one backend have in common: its health, and what its 429s have taught them."""

import asyncio
import math
import weakref

import msgspec

from retinue.runs.gate import Gate

_PROBE_SECONDS = 30.0
_SUCCESSES_PER_STEP = 4  # in multiples of the limit: each step up may cost everyone another pause
_PATIENCE = 120.0  # seconds: it must outlast a quota by the minute


class Health(msgspec.Struct):
    """Whether a backend is up. `failures` counts the attempts in a row that found it down."""

    has_answered: bool = False
    has_price: bool = False
    failures: int = 0
    probe_at: float = -math.inf

    @staticmethod
    def of(backend: object, loop: asyncio.AbstractEventLoop) -> "Health":
        """Finds a backend's health by identity, since an application's backend need not be hashable."""
        if (health := _HEALTH.get(key := id(backend))) is None:
            health = _HEALTH[key] = Health()
            try:
                weakref.finalize(backend, _HEALTH.pop, key, None)
            except TypeError:  # It takes no weak reference, so it is kept, and its id with it.
                weakref.finalize(loop, lambda kept: _HEALTH.pop(key, None), backend)
        return health

    def failed(self, now: float) -> None:
        self.failures += 1
        self.probe_at = now + _PROBE_SECONDS

    def take_probe(self, now: float) -> bool:
        """Whether it is time to try a backend that is down. Only one request is told so."""
        if is_due := now >= self.probe_at:
            self.probe_at = now + _PROBE_SECONDS
        return is_due


class Traffic:
    """One loop's requests to one backend. After a 429 they pause together, and fewer go at once."""

    def __init__(self, loop: asyncio.AbstractEventLoop, backend: object) -> None:
        self._loop, self._backend, self.health = loop, backend, Health.of(backend, loop)
        self._most: float = getattr(backend, "max_connections", math.inf)
        self._gate = Gate(self._most)
        self._paused_until = self._refusing_since = self.progress_at = -math.inf
        self.pauses_in_vain = self._in_flight = self.successes = 0
        self._users, self._is_ending = 0, False

    @staticmethod
    def join(loop: asyncio.AbstractEventLoop, backend: object) -> "Traffic":
        if (traffic := _TRAFFIC.get(key := (id(loop), id(backend)))) is None:
            traffic = _TRAFFIC[key] = Traffic(loop, backend)
        traffic._users += 1
        return traffic

    def part(self) -> None:
        """Counts a request as over. The traffic lasts one more turn, so that a burst can share it."""
        self._users -= 1
        if not (self._users or self._is_ending or self._loop.is_closed()):
            self._is_ending = True
            self._loop.call_soon(self._end_if_idle)

    def _end_if_idle(self) -> None:
        self._is_ending = False
        if not self._users:
            del _TRAFFIC[id(self._loop), id(self._backend)]

    def try_enter(self, tree: Gate | None, now: float) -> bool:
        """Takes a place if that needs no wait, which is the usual case."""
        if tree or self._paused_until > now or not self._gate.try_enter():
            return False
        self._in_flight += 1
        return True

    async def enter(self, tree: Gate | None, party: object) -> None:
        """Waits for a place. The tree's is held only to send, so it comes last, and a 429 gives it back."""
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
        self.health.has_answered, self.health.failures = True, 0
        self.successes += 1
        self.pauses_in_vain, self.progress_at = 0, self._loop.time()
        if (limit := self._gate.limit) < self._most:
            self._gate.limit = min(self._most, limit + 1 / (limit * _SUCCESSES_PER_STEP))

    def refused(self, sent_at: float) -> None:
        """Learns from a 429. The request must still count as in flight."""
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


_HEALTH: dict[int, Health] = {}
# Held weakly, since a loop may be closed before its traffic has ended.
_TRAFFIC = weakref.WeakValueDictionary[tuple[int, int], Traffic]()
