"""What is behind a `System`: its port, and the work that must not outlive it."""

import asyncio
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from loguru import logger

from retinue.system.actor_threads import ActorThreads
from retinue.system.future import release
from retinue.system.port import Port, Transport

_CENTURY = 100 * 365 * 86400
JOIN_TIMEOUT = 2.0


class Work(Protocol):
    """This is a run or a run scope, neither of which may outlive its system."""

    def shut_down(self) -> None:
        """Asks it to stop."""

    def abort(self) -> list[str]:
        """Resolves its futures without waiting any longer, and names what is still working."""


class SystemCore:
    def __init__(self, grace: float, port: Port) -> None:
        self.grace, self.port = grace, port
        self.stragglers: tuple[str, ...] = ()
        self.work: dict[Work, None] = {}
        self.closing = False
        self._idle: asyncio.Future[None] | None = None
        self._loop_watch: weakref.finalize[Any, Any] | None = None

    def open(self) -> None:
        loop = asyncio.get_running_loop()
        self.port.open(loop, self.connect(loop))

    def connect(self, loop: asyncio.AbstractEventLoop) -> Transport:
        # Closing a loop drops its timers, so the end of this one tells of that without polling.
        self._loop_watch = weakref.finalize(loop.call_later(_CENTURY, int), self._abort_if_loop_closed)
        self._loop_watch.atexit = False
        return ActorThreads(loop, self.port)

    async def close(self) -> None:
        if self.port.inherited:
            return
        self.closing = True
        try:
            for work in list(self.work):
                work.shut_down()
            if self.work:
                self._idle = self.port.loop.create_future()
                timer = self.port.loop.call_later(self.grace, release, self._idle)
                try:
                    await self._idle
                finally:
                    timer.cancel()
        finally:
            self.abort()
            self.port.transport.join(JOIN_TIMEOUT)

    def when_dropped(self, handle: object, function: Callable[..., object], *args: Any) -> None:
        """Calls `function` on the loop once nothing refers to a handle, since handles have no `close`."""
        weakref.finalize(handle, self.port.defer, function, *args).atexit = False

    def own(self, work: Work) -> None:
        self.work[work] = None

    def disown(self, work: Work) -> None:
        self.work.pop(work, None)
        if self._idle and not self.work and not self.port.closed:
            release(self._idle)

    def _abort_if_loop_closed(self) -> None:
        if not self.port.inherited and self.port.loop.is_closed():
            self.abort()

    def abort(self) -> None:
        if self.port.closed:
            return
        self.closing = True
        self.port.close()
        if self._loop_watch and (watch := self._loop_watch.detach()):
            watch[0].cancel()
        names = [name for work in reversed(list(self.work)) for name in work.abort()]
        self.work.clear()
        self.port.endpoints.clear()
        self.stragglers = tuple(dict.fromkeys(names))
        if self.stragglers:
            logger.warning("Still working at shutdown: {}", ", ".join(self.stragglers))
