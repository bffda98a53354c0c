"""A limit on how many may be doing something at once."""

import asyncio
from collections import deque


class Gate:
    """Lets `limit` in at a time, which may change. Parties take turns, and their waiters come in order."""

    __slots__ = ("_waiters", "inside", "limit")

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.inside = 0
        self._waiters: dict[object, deque[asyncio.Future[None]]] = {}

    def try_enter(self) -> bool:
        if self._waiters or self.inside + 1 > self.limit:
            return False
        self.inside += 1
        return True

    async def enter(self, party: object = None) -> None:
        if self.try_enter():
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(party, deque()).append(waiter)
        self._admit()
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():  # the place was given in the same moment
                self.leave()
            raise

    def leave(self) -> None:
        self.inside -= 1
        self._admit()

    def _admit(self) -> None:
        while self._waiters and self.inside + 1 <= self.limit:
            party = next(iter(self._waiters))
            queue = self._waiters.pop(party)
            waiter = queue.popleft()
            if queue:
                self._waiters[party] = queue
            if not waiter.done():
                self.inside += 1
                waiter.set_result(None)


class Nested(Gate):
    """Holds a child to its own limit, inside its tree's."""

    __slots__ = ("_own", "_tree")

    def __init__(self, own: Gate, tree: Gate) -> None:
        self._own, self._tree = own, tree

    def try_enter(self) -> bool:
        return False

    async def enter(self, party: object = None) -> None:
        await self._own.enter(party)
        try:
            await self._tree.enter(party)
        except BaseException:
            self._own.leave()
            raise

    def leave(self) -> None:
        self._tree.leave()
        self._own.leave()
