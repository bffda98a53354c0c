"""An event loop that is stepped by hand, in virtual time."""

import asyncio
import heapq
import itertools
import random
from collections import deque
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass
from typing import Any, TypeVarTuple

from retinue.system.future import running_loop
from retinue.system.world import Lane, World

Ts = TypeVarTuple("Ts")

_EPOCH = 1_700_000_000.0


@dataclass(slots=True, eq=False)
class Moment:
    """Something from outside that may happen at any step. `due` is the step that a seed chose for it."""

    name: str
    waiter: "asyncio.Future[None]"
    due: int | None = None


class VirtualWorld(World):
    def __init__(self, loop: "VirtualLoop", seed: int) -> None:
        self._loop, self._seed = loop, seed
        self._seeded: random.Random | None = None
        self._runs = itertools.count(1)

    def now(self) -> float:
        return _EPOCH + self._loop.time()

    def random(self) -> float:
        self._seeded = self._seeded or random.Random(f"world {self._seed}")
        return self._seeded.random()

    def new_id(self, kind: str) -> str:
        return f"{kind}-{next(self._runs):012x}"

    def start_thread(self, work: Callable[[], object], lane: Lane = "application") -> None:
        self._loop.call_soon(work)


class VirtualLoop(asyncio.BaseEventLoop):
    """Callbacks run first in, first out, as on any loop. It has no sockets, subprocesses or threads."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.world = VirtualWorld(self, seed)
        self.ready: deque[asyncio.Handle] = deque()
        self.tasks: list[asyncio.Task[Any]] = []
        self.errors: list[dict[str, Any]] = []
        self.moments: list[Moment] = []
        self.settling: list[asyncio.Future[None]] = []
        self._now = 0.0
        self._timers: list[tuple[float, int, asyncio.TimerHandle]] = []
        self._order = itertools.count()

    def time(self) -> float:
        return self._now

    def is_running(self) -> bool:
        return running_loop() is self

    def call_soon(
        self, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None
    ) -> asyncio.Handle:
        if self.is_closed():
            raise RuntimeError("Event loop is closed")
        handle = asyncio.Handle(callback, args, self, context)
        self.ready.append(handle)
        return handle

    call_soon_threadsafe = call_soon

    def call_at(
        self, when: float, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None
    ) -> asyncio.TimerHandle:
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        if when != float("inf"):
            heapq.heappush(self._timers, (when, next(self._order), timer))
        return timer

    def create_task(self, coro: Any, **options: Any) -> Any:
        # Kept in order of birth: `all_tasks` is a set, and the collector could end a forgotten task.
        task = super().create_task(coro, **options)
        self.tasks.append(task)
        return task

    def run_in_executor(self, executor: Any, func: Callable[[*Ts], Any], *args: *Ts) -> Any:
        future = self.create_future()

        def work() -> None:
            if not future.cancelled():
                try:
                    future.set_result(func(*args))
                except Exception as error:
                    future.set_exception(error)

        self.call_soon(work)
        return future

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        self.errors.append(context)

    def next_timer(self) -> float | None:
        timers = self._timers
        while timers and timers[0][2].cancelled():
            heapq.heappop(timers)
        return timers[0][0] if timers else None

    def fire_timer(self) -> None:
        """Move the clock to the earliest timer, and queue its callback."""
        self.next_timer()  # drops the cancelled ones
        when, _, timer = heapq.heappop(self._timers)
        self._now = max(self._now, when)
        self.ready.append(timer)

    def run_next(self) -> None:
        handle = self.ready.popleft()
        if not handle.cancelled():
            handle._run()  # noqa: SLF001

    def open_moments(self) -> list[Moment]:
        self.moments = [moment for moment in self.moments if not moment.waiter.done()]
        return self.moments

    def discard(self) -> None:
        self.ready.clear()
        self._timers.clear()
        asyncio._set_running_loop(None)  # noqa: SLF001
        self.close()


async def any_moment(name: str = "a moment comes") -> None:
    """In a scenario: return at some later step, before the clock moves on. `name` appears in the trace."""
    loop = _virtual_loop("any_moment")
    moment = Moment(name, loop.create_future())
    loop.moments.append(moment)
    await moment.waiter


async def settle() -> None:
    """In a scenario: return once nothing is left to run or deliver. The clock stays where it is."""
    loop = _virtual_loop("settle")
    waiter = loop.create_future()
    loop.settling.append(waiter)
    await waiter


def _virtual_loop(caller: str) -> VirtualLoop:
    loop = asyncio.get_running_loop()
    if not isinstance(loop, VirtualLoop):
        raise RuntimeError(f"{caller}() works only in a scenario that simulate() or explore() is running")
    return loop
