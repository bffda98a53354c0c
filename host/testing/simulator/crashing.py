"""`simulate`: a scenario in one process, or in several, each but the last killed or suspended."""

from collections.abc import Awaitable, Callable
from typing import Any, Generic, Literal, TypeVar, overload

from retinue.stores.base import Store
from retinue.system.system import System
from retinue.testing.simulator.database import FragileStore
from retinue.testing.simulator.process import Scenario
from retinue.testing.simulator.simulation import Simulation, check_count
from retinue.testing.simulator.trace import Trace
from retinue.testing.simulator.world import VirtualWorld

T = TypeVar("T")
Durable = Callable[[System, Store], Awaitable[T]]
Crash = Literal["killed", "suspended"]


@overload
def simulate(
    scenario: Scenario[T], *, seed: int = 0, latency: float = 0.0, trace: Trace | None = None
) -> T: ...
@overload
def simulate(
    scenario: Durable[T], *, crashes: int, seed: int = 0, latency: float = 0.0, trace: Trace | None = None
) -> T: ...
def simulate(
    scenario: Callable[..., Awaitable[T]],
    *,
    seed: int = 0,
    latency: float = 0.0,
    trace: Trace | None = None,
    crashes: int | None = None,
) -> T:
    """Run `async def scenario(system)` on one thread in virtual time, and return its result.

    A broken rule raises `Violation`. A timer that is due within `latency` seconds may fire ahead of
    messages in flight. Every step is added to `trace`.

    With `crashes`, it is `scenario(system, store)`. Up to so many times it is killed or cancelled at some
    step, and then called again with a new system and what the store has kept.
    """
    if crashes is None:
        return Simulation(scenario, VirtualWorld(seed, trace), latency).run()
    return Crashing(scenario, VirtualWorld(seed, trace), crashes, latency).run()


class Crashing(Generic[T]):
    """Runs a scenario, and starts it again in a new process after each crash.

    `span` is about how many steps the scenario takes, if known. `history` has the crashes so far.
    """

    def __init__(
        self, scenario: Durable[T], world: VirtualWorld, crashes: int, latency: float = 0.0, span: int = 0
    ) -> None:
        check_count("crashes", crashes, 0)
        self._scenario, self._world, self._crashes, self._latency = scenario, world, crashes, latency
        self.trace, self.store, self._span = world.trace, FragileStore(world), span
        self.history: list[Crash] = []

    def run(self) -> T:
        while True:
            process = Simulation(
                lambda system: self._scenario(system, self.store), self._world, self._latency
            )
            with process.alive():
                if len(self.history) == self._crashes or not (crash := self._crash(process)):
                    return process.finish()
                self.history.append(crash)
                self.store.is_dead = True
            self.store.restart()

    def _crash(self, process: Simulation[Any]) -> Crash | None:
        """Kills or suspends the process. Gives None if the scenario ends, fails or breaks a rule first."""
        choose, loop, lifetime = self._world.choose, process.loop, self._lifetime()
        process.advance(lifetime)
        self._span = max(self._span - lifetime, self._span // 3)
        if process.has_returned or process.is_over:
            return None
        if choose.random() < 0.4:
            loop.note("the process is told to stop")
            process.task.cancel()
            process.advance(self._world.max_steps if choose.random() < 0.8 else choose.randrange(60))
            if process.has_returned or loop.breach or process.error:
                return None
            if process.task.done():
                loop.note("the process has stopped")
                return "suspended"
        loop.note("the process is killed")
        process.cut_short()
        return "killed"

    def _lifetime(self) -> int:
        """Draws a number of steps. A process that resumes is often stopped while it still does."""
        choose = self._world.choose
        if self.history and choose.random() < 0.4:
            return choose.randrange(choose.choice((30, 100, 200)))
        return choose.randrange(self._span or choose.choice((100, 300, 300, 1000, 3000)))
