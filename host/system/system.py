"""A `System`: the four actors' threads, and the event loop that serves their host side."""

import asyncio
import threading
from typing import Self

from retinue.protocol.limits import check_positive
from retinue.system.core import JOIN_TIMEOUT, SystemCore
from retinue.system.future import Future, Promise, on_loop
from retinue.system.handle import Handle
from retinue.system.port import Port


class System(Handle[SystemCore]):
    """Serves any number of conversations and children, on four threads.

    `async with` uses the running event loop. Plain `with` runs one on a thread of its own.
    Leaving stops everything, and waits up to `shutdown_grace` seconds for it; `stragglers` then
    names whatever would not stop.
    """

    def __init__(self, *, shutdown_grace: float = 10.0) -> None:
        check_positive(shutdown_grace, "shutdown_grace")
        self._core = SystemCore(shutdown_grace, Port())

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """This is the event loop on which runs, `spawn` and hooks execute."""
        return self._core.port.loop

    @property
    def stragglers(self) -> tuple[str, ...]:
        return self._core.stragglers

    async def __aenter__(self) -> Self:
        self._core.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._core.close()

    def __enter__(self) -> Self:
        started: Promise[None] = Promise(None)
        leave: Promise[None] = Promise(None)
        left: Promise[None] = Promise(None)

        async def serve() -> None:
            try:
                async with self:
                    started.resolve(None)
                    await leave
            except BaseException as error:
                started.fail(error)
            finally:
                left.resolve(None)

        thread = threading.Thread(target=lambda: asyncio.run(serve()), name="retinue-loop", daemon=True)
        thread.start()
        started.get()
        self._own_loop: tuple[threading.Thread, Promise[None], Future[None]] = (thread, leave, left)
        return self

    def __exit__(self, *_: object) -> None:
        if self._core.port.inherited:
            return
        if on_loop(self.loop):
            raise RuntimeError("a System cannot be left from its own event loop")
        thread, leave, left = self._own_loop
        leave.resolve(None)
        left.get()
        thread.join(JOIN_TIMEOUT)
