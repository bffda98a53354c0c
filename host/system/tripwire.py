"""Noticing that the application is cancelling every task, as `asyncio.run` does at its end."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any

from retinue.system.future import release, start_task


class Tripwire(asyncio.Future[None]):
    """An idle task awaits this, so `tripped` is called as that is cancelled, before any task can react."""

    def __init__(self, loop: asyncio.AbstractEventLoop, tripped: Callable[[], None]) -> None:
        super().__init__(loop=loop)
        self._tripped, self._task = tripped, start_task(self._wait(), loop, Context())

    async def _wait(self) -> None:
        await self

    def cancel(self, msg: Any = None) -> bool:
        if not self.done():
            self._tripped()
        return super().cancel(msg)

    def remove(self) -> None:
        release(self)
