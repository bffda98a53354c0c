"""A `System`: the four actors' threads, and the event loop that serves their host side."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol, Self

from loguru import logger

from retinue.actors import four_actors
from retinue.actors.shell import Threads
from retinue.system.future import Future, Promise, call_on, on_loop, release
from retinue.system.port import Port, Transport

_CENTURY = 100 * 365 * 86400
_JOIN_TIMEOUT = 2.0


class Work(Protocol):
    """Something that must not outlive the system: a run, or a run scope."""

    def _shut_down(self) -> None:
        """Ask it to stop."""

    def _abort(self) -> list[str]:
        """Resolve its futures without waiting any longer, and name what is still working."""


class System:
    """Serves any number of conversations and children, on four threads.

    `async with` uses the running event loop. Plain `with` runs one on a thread of its own.
    Leaving stops everything, and waits up to `shutdown_grace` seconds for it; `stragglers` then
    names whatever would not stop.
    """

    def __init__(self, *, shutdown_grace: float = 10.0) -> None:
        if not shutdown_grace > 0:
            raise ValueError(f"shutdown_grace must be positive, not {shutdown_grace!r}")
        self.stragglers: tuple[str, ...] = ()
        self._grace = shutdown_grace
        self._port = Port()
        self._work: dict[Work, None] = {}
        self._closing = False
        self._idle: asyncio.Future[None] | None = None
        self._loop_watch: weakref.finalize[Any, Any] | None = None

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """Where runs, `spawn` and hooks execute."""
        return self._port.loop

    async def __aenter__(self) -> Self:
        loop = asyncio.get_running_loop()
        self._port.open(loop, self._connect(loop))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closing = True
        try:
            for work in list(self._work):
                work._shut_down()
            if self._work:
                self._idle = self.loop.create_future()
                timer = self.loop.call_later(self._grace, release, self._idle)
                try:
                    await self._idle
                finally:
                    timer.cancel()
        finally:
            self._abort()
            self._port.transport.join(_JOIN_TIMEOUT)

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
        if on_loop(self.loop):
            raise RuntimeError("a System cannot be left from its own event loop")
        thread, leave, left = self._own_loop
        leave.resolve(None)
        left.get()
        thread.join(_JOIN_TIMEOUT)

    def _connect(self, loop: asyncio.AbstractEventLoop) -> Transport:
        # Closing a loop drops its timers, so the end of this one tells of that without polling.
        self._loop_watch = weakref.finalize(loop.call_later(_CENTURY, int), self._abort_if_loop_closed)
        self._loop_watch.atexit = False
        port = self._port

        def to_host(messages: list[Any]) -> None:
            call_on(loop, port.deliver, messages)

        def on_exit(address: Any) -> None:
            call_on(loop, port.actor_died, address)

        return Threads(four_actors(), to_host, on_exit)

    def _when_dropped(self, handle: object, function: Callable[..., object], *args: Any) -> None:
        """Handles have no `close`: the actors forget their state once nothing refers to them."""
        weakref.finalize(handle, self._port.defer, function, *args).atexit = False

    def _own(self, work: Work) -> None:
        self._work[work] = None

    def _disown(self, work: Work) -> None:
        self._work.pop(work, None)
        if self._idle and not self._work and not self._port.closed:
            release(self._idle)

    def _abort_if_loop_closed(self) -> None:
        if self.loop.is_closed():
            self._abort()

    def _abort(self) -> None:
        if self._port.closed:
            return
        self._closing = True
        self._port.close()
        if self._loop_watch and (watch := self._loop_watch.detach()):
            watch[0].cancel()
        names = [name for work in reversed(list(self._work)) for name in work._abort()]
        self._work.clear()
        self._port.endpoints.clear()
        self.stragglers = tuple(dict.fromkeys(names))
        if self.stragglers:
            logger.warning("Still working at shutdown: {}", ", ".join(self.stragglers))
