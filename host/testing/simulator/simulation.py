"""One run of a scenario under one ordering."""

import asyncio
import gc
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from retinue.runtime.system import System
from retinue.testing.simulator.loop import VirtualLoop
from retinue.testing.simulator.network import SimulatedSystem

T = TypeVar("T")
MAX_STEPS = 5_000_000


class Violation(AssertionError):
    """A simulation broke a rule."""


async def settle() -> None:
    """In a scenario: return once nothing is left to run or deliver. The clock moves by a nanosecond."""
    await asyncio.sleep(1e-9)


def simulate(scenario: Callable[[System], Awaitable[T]], *, seed: int = 0) -> T:
    """Run `async def scenario(system)` on one thread in virtual time, and return its result."""
    loop, system, choose = VirtualLoop(seed), SimulatedSystem(), random.Random(seed)
    network = system._network

    async def main() -> T:
        async with system:
            return await scenario(system)

    def run(task: "asyncio.Task[T]") -> None:
        for _ in range(MAX_STEPS):
            if task.done():
                return
            timer = loop.next_timer()
            if loop.ready and (not network.channels or choose.random() < 0.6):
                handle = loop.ready.popleft()
                if not handle.cancelled():
                    handle._run()
            elif timer is not None and timer <= loop.time():
                loop.fire_timer()
            elif network.channels:
                network.deliver(choose.choice(list(network.channels)))
            elif timer is not None:
                loop.fire_timer()
            else:
                raise Violation("deadlock: the scenario waits, and nothing is left that could wake it")
        raise Violation(f"the scenario did not end within {MAX_STEPS} steps")

    outer, collecting = asyncio._get_running_loop(), gc.isenabled()
    asyncio._set_running_loop(loop)
    gc.disable()
    try:
        task = loop.create_task(main())
        run(task)
        result: T = task.result()
        return result
    except BaseException as error:
        error.add_note(f"simulated with seed={seed}")
        raise
    finally:
        system._abort()
        for _ in range(10):
            for left in loop.tasks:
                left.cancel()
            for _ in range(100_000):
                if not loop.ready:
                    break
                if not (handle := loop.ready.popleft()).cancelled():
                    handle._run()
        asyncio._set_running_loop(outer)
        loop.discard()
        if collecting:
            gc.enable()
