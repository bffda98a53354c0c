"""Work that keeps a conversation open for as long as it lasts. Used on the host's loop."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import TypeVar

from retinue.system.future import Future, spawn

T = TypeVar("T")


class Errands:
    """Runs errands. It calls `ended` after each, and `failed` with an error that nobody waits for."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, ended: Callable[[], None], failed: Callable[[Exception], None]
    ) -> None:
        self._loop, self._ended, self._failed = loop, ended, failed
        self._under_way = 0

    def __bool__(self) -> bool:
        return self._under_way > 0

    def start(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """Runs `work` outside the context of any run that asked for it."""

        async def run() -> T:
            try:
                return await work()
            finally:
                self._under_way -= 1
                self._ended()

        self._under_way += 1
        return Context().run(spawn, self._loop, run)

    def chore(self, work: Callable[[], Awaitable[None]]) -> Future[None]:
        """Runs an errand that nobody waits for."""

        async def run() -> None:
            try:
                await work()
            except Exception as error:
                self._failed(error)

        return self.start(run)
