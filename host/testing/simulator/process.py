"""A scenario on its own event loop and system, which a seed or the explorer moves on step by step."""

import asyncio
import contextlib
import gc
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from retinue.actors.logic import Logic
from retinue.system.future import release, running_loop
from retinue.system.system import System
from retinue.testing.rules.watch import WatchedPort
from retinue.testing.simulator.loop import Breach, Timer, VirtualLoop
from retinue.testing.simulator.network import Network
from retinue.testing.simulator.real_threads import NO_THREADS
from retinue.testing.simulator.system import SimulatedSystem
from retinue.testing.simulator.world import VirtualWorld

T = TypeVar("T")
Scenario = Callable[[System], Awaitable[T]]

_CLEANUP_ROUNDS = 10
_CLEANUP_STEPS = 1_000_000


class Process(Generic[T]):
    """A timer that is due within `latency` seconds may fire ahead of the messages in `network`."""

    def __init__(
        self,
        scenario: Scenario[T],
        world: VirtualWorld,
        network: Network,
        latency: float,
        frugal: bool = False,
    ) -> None:
        if not latency >= 0:
            raise ValueError(f"latency must not be negative, not {latency!r}")
        self.loop = loop = VirtualLoop(world, frugal)
        self.network, self.latency = network, latency
        self.port = WatchedPort(loop.report, world.new_number)
        system = SimulatedSystem(self.port, network)
        self.core, self.has_returned = system.simulated, False
        self.task: asyncio.Task[T] = loop.create_task(self._main(scenario, system))

    async def _main(self, scenario: Scenario[T], system: System) -> T:
        async with system:
            result = await scenario(system)
            self.has_returned = True
            await self.core.wind_down()
            return result

    def rest(self, timer: Timer | None) -> None:
        """Wakes whoever waits for nothing to be left to run or deliver, or else moves the clock."""
        loop = self.loop
        self.port.check_at_rest()
        loop.real_threads.wait_for_new()
        if loop.settling:
            release(loop.settling.pop(0))
        elif timer:
            loop.fire(timer)
        else:
            loop.real_threads.blame_any()
            loop.report("system.no-deadlock", "deadlock: the scenario waits, and nothing can wake it")

    @property
    def error(self) -> BaseException | None:
        """Gives what the scenario has raised. It outranks a breach, unless a real thread may be its cause."""
        has_thread = self.loop.breach and self.loop.breach.rule == NO_THREADS
        return (
            self.task.exception() if self.task.done() and not (self.task.cancelled() or has_thread) else None
        )

    def close(self) -> None:
        """Lets what is left run its `finally` blocks here, and not whenever it is collected."""
        loop = self.loop
        loop.steps = []  # the story has ended
        switch_to(loop)
        for task in loop.tasks:  # first, so that nothing which the abort wakes can go on
            task.cancel()
        for moment in loop.moments:
            if not (moment.waiter or moment.lane):  # a thread has done its work, and a task waits to hear
                moment.happen()
        if self.port.started:
            self.core.abort()
        for _ in range(_CLEANUP_ROUNDS):
            if not [task for task in loop.tasks if task.cancel()]:
                break
            for _ in range(_CLEANUP_STEPS):
                if not loop.ready:
                    break
                loop.run_next()
        switch_to(None)
        loop.close()


def leftovers(actors: Iterable[Logic]) -> Breach | None:
    holders = [logic.address for logic in actors if not logic.is_empty()]
    detail = f"all work has ended, and state is left in the {' and the '.join(holders)}"
    return Breach("system.no-leftovers", detail) if holders else None


switch_to = asyncio._set_running_loop  # noqa: SLF001 (asyncio exports it for those who write a loop)


@contextlib.contextmanager
def simulating() -> Iterator[None]:
    """Sets the caller's loop aside, and stops the cycle collector, whose finalizers run at any step."""
    outer: Any = running_loop()
    caller = asyncio.current_task() if outer else None
    collecting = gc.isenabled()
    if caller:  # from Python 3.14 a thread has one current task, whatever the loop
        asyncio._leave_task(outer, caller)  # noqa: SLF001
    gc.disable()
    try:
        yield
    finally:
        switch_to(outer)
        if caller:
            asyncio._enter_task(outer, caller)  # noqa: SLF001
        if collecting:
            gc.enable()
