"""An event loop that is stepped by hand, in virtual time."""

import asyncio
import bisect
import contextvars
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVarTuple

from retinue.system.future import release, running_loop
from retinue.system.handle import core_of
from retinue.system.world import Lane
from retinue.testing.simulator.real_threads import NO_THREADS, RealThreads
from retinue.testing.simulator.world import VirtualWorld
from retinue.transcript.writer import LINGER, Writer

Ts = TypeVarTuple("Ts")

_SAME_TIME = 1e-9  # 0.1 s and 0.2 s end together with 0.3 s


class Breach(NamedTuple):
    """A rule was broken. `scope` is the run scope, pool or bus that it is about, or 0."""

    rule: str
    detail: str
    scope: int = 0


class Timer(NamedTuple):
    when: float
    order: int
    handle: asyncio.TimerHandle
    keeps_its_order: bool


@dataclass(slots=True, eq=False)
class Moment:
    """This is something from outside that may happen at any step. `due` is the step chosen for it.

    It is a scenario's `any_moment`, with its `waiter`, or one half of a thread's work, with its `lane`.
    """

    name: str
    happen: Callable[[], object]
    waiter: "asyncio.Future[None] | None" = None
    lane: Lane | None = None
    due: int | None = None


class VirtualLoop(asyncio.BaseEventLoop):
    """Callbacks run first in, first out, as on any loop. It has no sockets or subprocesses.

    A thread's work is done at one moment, and what it sets off reaches the loop at another. With `frugal`,
    only the application's threads and timers race, Retinue's own keep their order, and records are stored
    without lingering.
    """

    def __init__(self, world: VirtualWorld, frugal: bool = False) -> None:
        super().__init__()
        self.world, self.steps, self._frugal = world, core_of(world.trace), frugal
        self.ready: deque[asyncio.Handle] = deque()
        self.tasks: list[asyncio.Task[Any]] = []
        self.errors: list[dict[str, Any]] = []
        self.moments: list[Moment] = []
        self.settling: list[asyncio.Future[None]] = []
        self.breach: Breach | None = None
        self.real_threads = RealThreads(functools.partial(self.report, NO_THREADS))
        self._timers: list[Timer] = []  # sorted
        self._order = itertools.count()
        self._threads = itertools.count(1)

    def note(self, text: str) -> None:
        self.steps.append((self.world.time, "host", "host", text))

    def report(self, rule: str, detail: str, scope: int = 0) -> None:
        """The first breach is kept and not raised, since the code that is being watched would catch it."""
        self.breach = self.breach or Breach(rule, detail, scope)

    # As asyncio sees it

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
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        is_own = self._frugal and (getattr(callback, "__module__", None) or "").startswith("retinue.")
        if (
            is_own
            and isinstance(getattr(callback, "__self__", None), Writer)
            and when <= self.time() + LINGER
        ):
            self.ready.append(handle)
        elif when != math.inf:
            bisect.insort(self._timers, Timer(when, next(self._order), handle, is_own))
        return handle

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

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        self.errors.append(context)

    # As the simulator steps it

    def run_next(self) -> None:
        handle = self.ready.popleft()
        if not handle.cancelled():
            handle._run()  # noqa: SLF001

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

    def let_happen(self, moment: Moment) -> None:
        self.moments.remove(moment)
        if not moment.name.startswith("store thread"):  # they would crowd the story
            self.note(moment.name)
        moment.happen()

    def next_timer(self) -> float:
        while self._timers and self._timers[0].handle.cancelled():
            del self._timers[0]
        return self._timers[0].when if self._timers else math.inf

    def has_timer_within(self, seconds: float) -> bool:
        return self.next_timer() <= self.world.time + seconds and bool(self._timers)

    def next_timers(self) -> list[Timer]:
        """Gives the earliest, and those that tie with it. Any of them may fire first."""
        limit = self.next_timer() + _SAME_TIME
        end = bisect.bisect(self._timers, limit, key=lambda timer: timer.when)
        tied = [timer for timer in self._timers[:end] if not timer.handle.cancelled()]
        first = next((timer for timer in tied if timer.keeps_its_order), None)
        return [timer for timer in tied if timer is first or not timer.keeps_its_order]

    def fire(self, timer: Timer) -> None:
        self._timers.remove(timer)
        self.world.time = max(self.world.time, timer.when)
        self.ready.append(timer.handle)


async def any_moment(name: str = "a moment comes") -> None:
    """Return at some later step of a scenario, before the clock moves on. `name` appears in the trace."""
    loop = virtual_loop()
    waiter = loop.create_future()
    loop.moments.append(moment := Moment(name, functools.partial(release, waiter), waiter))
    try:
        await waiter
    finally:
        if moment in loop.moments:  # the wait was cancelled
            loop.moments.remove(moment)


async def settle() -> None:
    """Return once a scenario has nothing left to run or deliver. The clock stays where it is."""
    loop = virtual_loop()
    loop.settling.append(waiter := loop.create_future())
    await waiter


def note(text: str) -> None:
    """Adds a line to the story."""
    virtual_loop().note(text)


def report(rule: str, detail: str, scope: int = 0) -> None:
    """Keeps the first breach. It is not raised, since the code that is being watched would catch it."""
    virtual_loop().report(rule, detail, scope)


def virtual_loop() -> VirtualLoop:
    loop = asyncio.get_running_loop()
    if not isinstance(loop, VirtualLoop):
        raise RuntimeError("this works only in a scenario that simulate() or explore() is running")
    return loop
