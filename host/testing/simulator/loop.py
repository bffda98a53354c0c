"""An event loop that is stepped by hand, in virtual time."""

import asyncio
import contextvars
import heapq
import itertools
import random
from collections import deque
from collections.abc import Callable
from typing import Any

from retinue.runtime.world import World

_EPOCH = 1_700_000_000.0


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

    def new_run_id(self) -> str:
        return f"run-{next(self._runs):012x}"

    def start_thread(self, work: Callable[[], None]) -> None:
        self._loop.call_soon(work)


class VirtualLoop(asyncio.BaseEventLoop):
    """Callbacks run first in, first out, as on any loop. It has no sockets, subprocesses or threads."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.world = VirtualWorld(self, seed)
        self.ready: deque[asyncio.Handle] = deque()
        self.tasks: list[asyncio.Task[Any]] = []
        self.errors: list[dict[str, Any]] = []
        self._now = 0.0
        self._timers: list[tuple[float, int, asyncio.TimerHandle]] = []
        self._order = itertools.count()

    def time(self) -> float:
        return self._now

    def is_running(self) -> bool:
        return asyncio._get_running_loop() is self

    def call_soon(self, callback: Any, *args: Any, context: contextvars.Context | None = None) -> Any:
        if self.is_closed():
            raise RuntimeError("Event loop is closed")
        handle = asyncio.Handle(callback, args, self, context)
        self.ready.append(handle)
        return handle

    call_soon_threadsafe = call_soon

    def call_at(
        self, when: float, callback: Any, *args: Any, context: contextvars.Context | None = None
    ) -> Any:
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        if when != float("inf"):
            heapq.heappush(self._timers, (when, next(self._order), timer))
        return timer

    def create_task(self, coro: Any, **options: Any) -> Any:
        # Kept in order of birth: `all_tasks` is a set, and the collector could end a forgotten task.
        task = super().create_task(coro, **options)
        self.tasks.append(task)
        return task

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:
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
        when, _, timer = heapq.heappop(self._timers)
        self._now = max(self._now, when)
        self.ready.append(timer)

    def discard(self) -> None:
        self.ready.clear()
        self._timers.clear()
        self.close()
