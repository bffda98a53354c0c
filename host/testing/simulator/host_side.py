"""A scenario on its own event loop and system, which a seed or the explorer moves on step by step."""

import asyncio
import contextlib
import gc
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from retinue.actors.logic import Logic
from retinue.system.future import release, running_loop
from retinue.system.handle import core_of
from retinue.system.port import Transport
from retinue.system.system import System
from retinue.testing.rules.watch import Breach
from retinue.testing.simulator.loop import Moment, VirtualLoop
from retinue.testing.simulator.real_threads import NO_THREADS, blame
from retinue.testing.simulator.system import SimulatedSystem
from retinue.testing.simulator.trace import Trace

T = TypeVar("T")
Scenario = Callable[[System], Awaitable[T]]

_CLEANUP_ROUNDS = 10
_CLEANUP_STEPS = 1_000_000


class HostSide(Generic[T]):
    def __init__(self, scenario: Scenario[T], transport: Transport, trace: Trace, loop: VirtualLoop) -> None:
        self.loop, self.returned = loop, False
        self.system = SimulatedSystem(transport, core_of(trace))
        self.core = self.system.simulated
        self.port, self.watch = self.core.port, self.core.watch
        self.task: asyncio.Task[T] = self.loop.create_task(self._main(scenario))

    async def _main(self, scenario: Scenario[T]) -> T:
        async with self.system:
            result = await scenario(self.system)
            self.returned = True
            await self.core.wind_down()
            return result

    def timer_within(self, seconds: float) -> bool:
        when = self.loop.next_timer()
        return when is not None and when <= self.loop.time() + seconds

    def let_happen(self, moment: Moment) -> None:
        self.loop.moments.remove(moment)
        if not moment.name.startswith("store thread"):  # they would crowd the story
            self.core.note(moment.name)
        moment.happen()

    def rest(self, timer: asyncio.TimerHandle | None) -> None:
        """Nothing is left to run or deliver: wake whoever waits for that, or else move the clock."""
        loop = self.loop
        self.watch.at_rest()
        loop.real_threads.wait_for_new()
        if loop.settling:
            release(loop.settling.pop(0))
        elif timer:
            loop.fire_timer(timer)
        elif threads := loop.real_threads.suspects():
            self.watch.report(NO_THREADS, blame(threads))
        else:
            self.watch.report("system.no-deadlock", "deadlock: the scenario waits, and nothing can wake it")

    @property
    def breach(self) -> Breach | None:
        caller = self.loop.real_threads.caller
        return Breach(NO_THREADS, blame([caller])) if caller else self.watch.breach

    def close(self) -> None:
        """Let what is left run its `finally` blocks here, and not whenever it is collected."""
        loop = self.loop
        for task in loop.tasks:  # first, so that nothing which the abort wakes can go on
            task.cancel()
        for moment in loop.moments:
            if not (moment.waiter or moment.lane):  # a thread has done its work, and a task waits to hear
                moment.happen()
        if self.port.started:
            self.core.abort()
        for _ in range(_CLEANUP_ROUNDS):
            unfinished = [task for task in loop.tasks if not task.done()]
            if not unfinished:
                break
            for task in unfinished:
                task.cancel()
            for _ in range(_CLEANUP_STEPS):
                if not loop.ready:
                    break
                loop.run_next()
        loop.discard()


def leftovers(actors: Iterable[Logic]) -> Breach | None:
    holders = [logic.address for logic in actors if not logic.is_empty()]
    detail = f"all work has ended, and state is left in the {' and the '.join(holders)}"
    return Breach("system.no-leftovers", detail) if holders else None


@contextlib.contextmanager
def running(loop: asyncio.AbstractEventLoop | None) -> Iterator[None]:
    """With the cycle collector off, since a finalizer could otherwise run at any step."""
    outer: Any = running_loop()
    caller = asyncio.current_task() if outer else None
    collecting = gc.isenabled()
    if caller:  # from Python 3.14 a thread has one current task, whatever the loop
        asyncio._leave_task(outer, caller)  # noqa: SLF001
    asyncio._set_running_loop(loop)  # noqa: SLF001
    gc.disable()
    try:
        yield
    finally:
        asyncio._set_running_loop(outer)  # noqa: SLF001
        if caller:
            asyncio._enter_task(outer, caller)  # noqa: SLF001
        if collecting:
            gc.enable()
