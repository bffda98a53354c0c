"""`simulate`: a scenario in one process, or in several, each but the last killed or suspended."""

import random
from collections.abc import Awaitable, Callable
from typing import Any, Generic, Literal, TypeVar, overload

from retinue.stores.base import Store
from retinue.system.system import System
from retinue.testing.simulator.fragile_store import FragileStore
from retinue.testing.simulator.host_side import Scenario
from retinue.testing.simulator.simulation import MAX_STEPS, Simulation
from retinue.testing.simulator.trace import Trace

T = TypeVar("T")
Process = Callable[[System, Store], Awaitable[T]]
Crash = Literal["killed", "suspended"]


@overload
def simulate(
    scenario: Scenario[T], *, seed: int = 0, latency: float = 0.0, trace: Trace | None = None
) -> T: ...
@overload
def simulate(
    scenario: Process[T], *, crashes: int, seed: int = 0, latency: float = 0.0, trace: Trace | None = None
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
        return Simulation(scenario, seed, latency, trace).run()
    return Crashing(scenario, seed, latency, trace, crashes).run()


class Crashing(Generic[T]):
    """`span` is about how many steps the scenario takes, if known. `history` has the crashes so far."""

    def __init__(
        self,
        process: Process[T],
        seed: int,
        latency: float,
        trace: Trace | None,
        crashes: int,
        max_steps: int = MAX_STEPS,
    ) -> None:
        if not (isinstance(crashes, int) and crashes >= 0):
            raise ValueError(f"crashes must be a whole number of at least 0, not {crashes!r}")
        self.trace = Trace() if trace is None else trace
        self.history: list[Crash] = []
        self.span: int | None = None
        self.steps = 0
        self._process, self._seed, self._latency = process, seed, latency
        self._crashes, self._max_steps = crashes, max_steps
        self._choose = random.Random(f"crashes {seed}")
        self.store = FragileStore(self._choose)

    def run(self) -> T:
        process: Simulation[T] | None = None
        while True:
            process = Simulation(
                lambda system: self._process(system, self.store),
                self._seed,
                self._latency,
                self.trace,
                max_steps=self._max_steps,
                after=process,
            )
            with process.alive():
                crash = self._crash(process) if len(self.history) < self._crashes else None
                if crash is None:
                    result = process.finish()
                    self.steps = process.step
                    return result
            self.history.append(crash)
            self.store.restart()

    def _crash(self, process: Simulation[Any]) -> Crash | None:
        """None if the scenario ends, fails or breaks a rule first."""
        choose, host = self._choose, process.host
        lifetime = self._lifetime()
        process.advance(lifetime)
        if self.span:
            self.span = max(self.span - lifetime, self.span // 3)
        if host.returned or host.breach or host.task.done():
            return None
        if choose.random() < 0.4:
            host.core.note("the process is told to stop")
            host.task.cancel()
            process.advance(self._max_steps if choose.random() < 0.8 else choose.randrange(60))
            if host.returned or host.breach or (host.task.done() and not host.task.cancelled()):
                return None
            if host.task.done():
                host.core.note("the process has stopped")
                self.store.is_dead = True
                return "suspended"
        host.core.note("the process is killed")
        self.store.is_dying = True
        for moment in [moment for moment in host.loop.moments if moment.lane == "store"]:
            if choose.random() < 0.7:
                moment.happen()
        self.store.is_dead = True
        return "killed"

    def _lifetime(self) -> int:
        """A process that resumes is often stopped while it still does."""
        choose = self._choose
        if self.history and choose.random() < 0.4:
            return choose.randrange(choose.choice((30, 100, 200)))
        return choose.randrange(self.span or choose.choice((100, 300, 300, 1000, 3000)))
