"""A first come, first served limit on how many may be doing something at once."""

import asyncio
from collections import deque


class Gate:
    """Unlike a semaphore's, its limit can change while it is in use."""

    __slots__ = ("_waiters", "inside", "limit")

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.inside = 0
        self._waiters: deque[asyncio.Future[None]] | None = None

    async def enter(self) -> None:
        if not self._waiters and self.inside + 1 <= self.limit:
            self.inside += 1
            return
        waiter = asyncio.get_running_loop().create_future()
        if self._waiters is None:
            self._waiters = deque()
        self._waiters.append(waiter)
        self._admit()
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():  # the place was given in the same moment
                self.leave()
            raise

    def leave(self) -> None:
        self.inside -= 1
        if self._waiters:
            self._admit()

    def _admit(self) -> None:
        while self._waiters and self.inside + 1 <= self.limit:
            waiter = self._waiters.popleft()
            if not waiter.done():
                self.inside += 1
                waiter.set_result(None)


class Nested(Gate):
    """A child's own limit, inside its tree's."""

    __slots__ = ("_own", "_tree")

    def __init__(self, own: Gate, tree: Gate) -> None:
        self._own, self._tree = own, tree

    async def enter(self) -> None:
        await self._own.enter()
        try:
            await self._tree.enter()
        except BaseException:
            self._own.leave()
            raise

    def leave(self) -> None:
        self._tree.leave()
        self._own.leave()
