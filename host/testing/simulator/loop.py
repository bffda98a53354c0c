"""An event loop that is stepped by hand, in virtual time."""

import asyncio
import contextvars
import functools
import heapq
import itertools
import random
from collections import deque
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass
from typing import Any, TypeVarTuple

from retinue.system.future import release, running_loop
from retinue.system.world import Lane, World
from retinue.testing.simulator.real_threads import RealThreads
from retinue.transcript.writer import LINGER, Writer

Ts = TypeVarTuple("Ts")

_EPOCH = 1_700_000_000.0
_FOR_EVER = 10 * 365 * 86400.0
_SAME_TIME = 1e-9  # 0.1 s and 0.2 s end together with 0.3 s


@dataclass(slots=True, eq=False)
class Moment:
    """Something from outside that may happen at any step. `due` is the step that a seed chose for it.

    It is a scenario's `any_moment`, with its `waiter`, or one half of a thread's work, with its `lane`.
    """

    name: str
    happen: Callable[[], object]
    waiter: "asyncio.Future[None] | None" = None
    lane: Lane | None = None
    due: int | None = None


class VirtualWorld(World):
    """It outlasts a crash: the next process gets the same clock, and ids that are new."""

    loses_signals = False

    def __init__(self, seed: int) -> None:
        self.time = self.last_write = 0.0
        self._seed = seed
        self._seeded: random.Random | None = None
        self._runs = itertools.count(1)

    def now(self) -> float:
        return _EPOCH + self.time

    def uptime(self) -> float:
        return self.time

    def repeat(self, step: Callable[[], float], pause: float, name: str) -> Callable[[], None]:
        loop, stop = _virtual_loop(name), asyncio.Event()

        def work() -> None:
            if not stop.is_set():
                loop.call_later(step(), loop.start_thread, work, "store")

        loop.call_later(pause, loop.start_thread, work, "store")
        return stop.set

    def poll_after(self, seconds: float) -> float:
        """Never, where no signal is lost, since a poll would keep a deadlock from being seen as one.

        Elsewhere polls slow down while nothing is written, so that a wait of days takes few steps.
        """
        quiet = self.time - self.last_write
        return max(seconds, quiet / 4) if self.loses_signals and quiet < _FOR_EVER else float("inf")

    def random(self) -> float:
        self._seeded = self._seeded or random.Random(f"world {self._seed}")
        return self._seeded.random()

    def new_id(self, kind: str) -> str:
        return f"{kind}-{next(self._runs):012x}"

    def start_thread(self, work: Callable[[], object], lane: Lane = "application") -> None:
        _virtual_loop("start_thread").start_thread(work, lane)


class VirtualLoop(asyncio.BaseEventLoop):
    """Callbacks run first in, first out, as on any loop. It has no sockets or subprocesses.

    A thread's work is done at one moment, and what it sets off reaches the loop at another. With `frugal`,
    only the application's threads and timers race, Retinue's own keep their order, and records are stored
    without lingering.
    """

    def __init__(self, world: VirtualWorld, frugal: bool = False) -> None:
        super().__init__()
        self.world = world
        self.ready: deque[asyncio.Handle] = deque()
        self.tasks: list[asyncio.Task[Any]] = []
        self.errors: list[dict[str, Any]] = []
        self.moments: list[Moment] = []
        self.settling: list[asyncio.Future[None]] = []
        self.real_threads = RealThreads()
        self._frugal = frugal
        self._timers: list[tuple[float, int, asyncio.TimerHandle, bool]] = []  # the last: is it Retinue's?
        self._order = itertools.count()
        self._threads = itertools.count(1)

    def time(self) -> float:
        return self.world.time

    def is_running(self) -> bool:
        return running_loop() is self

    def call_soon(
        self, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None
    ) -> asyncio.Handle:
        if self.is_closed():
            raise RuntimeError("Event loop is closed")
        handle = asyncio.Handle(callback, args, self, context)
        if not self.real_threads.is_calling():
            self.ready.append(handle)
        return handle

    call_soon_threadsafe = call_soon

    def call_at(
        self, when: float, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None
    ) -> asyncio.TimerHandle:
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        is_write = isinstance(getattr(callback, "__self__", None), Writer)
        if self._frugal and is_write and when <= self.time() + LINGER:
            self.ready.append(timer)
        elif when != float("inf"):
            is_own = (getattr(callback, "__module__", None) or "").startswith("retinue.")
            heapq.heappush(self._timers, (when, next(self._order), timer, is_own))
        return timer

    def create_task(self, coro: Any, **options: Any) -> Any:
        # Kept in order of birth: `all_tasks` is a set, and the collector could end a forgotten task.
        task = super().create_task(coro, **options)
        self.tasks.append(task)
        return task

    def run_in_executor(self, executor: Any, func: Callable[[*Ts], Any], *args: *Ts) -> Any:
        future = self.create_future()

        def tell(setter: Callable[[Any], None], outcome: Any) -> None:
            if not future.cancelled():
                setter(outcome)

        def work() -> None:
            try:
                self.call_soon(tell, future.set_result, func(*args))
            except Exception as error:
                self.call_soon(tell, future.set_exception, error)

        self.start_thread(work, "application")
        return future

    def start_thread(self, work: Callable[[], object], lane: Lane) -> None:
        if self._frugal and lane == "store":
            self.call_soon(work)
            return
        name = f"{lane} thread {next(self._threads)}"
        handle = asyncio.Handle(work, (), self, contextvars.copy_context())

        def run() -> None:
            ready, self.ready = self.ready, deque([handle])
            self.run_next()
            set_off, self.ready = self.ready, ready
            if set_off:
                self.moments.append(Moment(f"{name} returns", lambda: self.ready.extend(set_off)))

        self.moments.append(Moment(f"{name} works", run, lane=lane))

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        self.errors.append(context)

    def next_timer(self) -> float | None:
        timers = self._timers
        while timers and timers[0][2].cancelled():
            heapq.heappop(timers)
        return timers[0][0] if timers else None

    def next_timers(self) -> list[asyncio.TimerHandle]:
        """The earliest, and those that tie with it. Any of them may fire first."""
        if (when := self.next_timer()) is None:
            return []
        timers, tied = self._timers, []
        while timers and timers[0][0] <= when + _SAME_TIME:
            if not (entry := heapq.heappop(timers))[2].cancelled():
                tied.append(entry)
        for entry in tied:
            heapq.heappush(timers, entry)
        first_own = next((timer for *_, timer, is_own in tied if is_own), None)
        return [timer for *_, timer, is_own in tied if not (self._frugal and is_own) or timer is first_own]

    def fire_timer(self, timer: asyncio.TimerHandle) -> None:
        """Move the clock to one of `next_timers`, and queue its callback."""
        passed = []
        while (entry := heapq.heappop(self._timers))[2] is not timer:
            passed.append(entry)
        for entry in passed:
            heapq.heappush(self._timers, entry)
        self.world.time = max(self.world.time, timer.when())
        self.ready.append(timer)

    def run_next(self) -> None:
        handle = self.ready.popleft()
        if not handle.cancelled():
            handle._run()  # noqa: SLF001

    def open_moments(self) -> list[Moment]:
        self.moments = [moment for moment in self.moments if not (moment.waiter and moment.waiter.done())]
        return self.moments

    def discard(self) -> None:
        self.ready.clear()
        self._timers.clear()
        asyncio._set_running_loop(None)  # noqa: SLF001
        self.close()


async def any_moment(name: str = "a moment comes") -> None:
    """In a scenario: return at some later step, before the clock moves on. `name` appears in the trace."""
    loop = _virtual_loop("any_moment")
    waiter = loop.create_future()
    loop.moments.append(Moment(name, functools.partial(release, waiter), waiter))
    await waiter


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
