"""`simulate_fleet`: several processes on one store and one clock, and what goes wrong with them."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from retinue.stores.base import Store, StoreUnreachable
from retinue.stores.sql_store import SqlStore
from retinue.system.future import Promise
from retinue.system.handle import core_of
from retinue.system.system import System
from retinue.testing.simulator.database import Link, Server
from retinue.testing.simulator.host_side import running
from retinue.testing.simulator.simulation import MAX_STEPS, Simulation
from retinue.testing.simulator.trace import Trace

T = TypeVar("T")
Request = Callable[[Callable[[Any], Awaitable[Any]]], Awaitable[Any]]
Start = Callable[[System, Store, int], contextlib.AbstractAsyncContextManager[Any]]

FAULTS = ("killed", "frozen", "cut off", "half cut off", "replaced")
_SECONDS = (0.3, 3, 15, 45)  # on both sides of a lease, and of a writer's patience
_RETRY_AFTER = 0.5


def simulate_fleet(
    scenario: Callable[[Request], Awaitable[T]],
    replica: Start,
    *,
    seed: int = 0,
    hosts: int = 3,
    faults: int = 2,
    trace: Trace | None = None,
) -> T:
    """Run `async def scenario(request)` against `hosts` processes on one store, and return its result.

    Each process enters `replica(system, store, version)`, which is usually a `Host`. `await request(work)`
    awaits `work(host)` in one of them, and again in another if that one ends or cannot reach the store.
    Up to `faults` times, a process is killed, frozen, cut off from the store or replaced by a new version.
    """
    return Fleet(scenario, replica, seed, hosts, faults, trace).run()


class _Replica:
    """`serving` is what the application gave, for as long as it takes requests."""

    def __init__(self, start: Start, version: int, server: Server, process: Callable[..., Simulation[None]]):
        self.process = process(lambda system: self._serve(start(system, SqlStore(self.link), version)))
        self.name, self.loop = f"host {self.process.processes - 1}", self.process.host.loop
        self.link: Link = Link(server, self.name, self.loop)
        self.serving: Any = None
        self.is_frozen = False
        self.told_to_stop: Promise[None] = Promise(None)
        self.requests: dict[asyncio.Task[Any], None] = {}

    @property
    def is_well(self) -> bool:
        return not (self.is_frozen or self.link.failing or self.told_to_stop.done())

    async def _serve(self, application: contextlib.AbstractAsyncContextManager[Any]) -> None:
        async with application as self.serving:
            await self.told_to_stop
            self.serving = None
            for task in self.requests:
                task.cancel()
            await asyncio.gather(*self.requests, return_exceptions=True)

    def take(self, work: Callable[[Any], Awaitable[T]]) -> "Promise[asyncio.Task[T]]":
        async def handle() -> T:
            return await work(self.serving)

        ended: Promise[asyncio.Task[T]] = Promise(None)
        task = self.loop.create_task(handle())
        self.requests[task] = None
        task.add_done_callback(self.requests.pop)
        task.add_done_callback(ended.resolve)
        return ended


class Fleet(Generic[T]):
    """The scenario has a process of its own, which nothing disturbs. So has `store`.

    `on_fault(fault, seconds)` is told of each fault as it begins, and `history` has them all.
    """

    def __init__(
        self,
        scenario: Callable[[Request], Awaitable[T]],
        start: Start,
        seed: int,
        hosts: int,
        faults: int,
        trace: Trace | None,
        max_steps: int = MAX_STEPS,
    ) -> None:
        for name, count, least in (("hosts", hosts, 1), ("faults", faults, 0)):
            if not (isinstance(count, int) and count >= least):
                raise ValueError(f"{name} must be a whole number of at least {least}, not {count!r}")
        self._outside = Simulation(lambda _: self._play(scenario), seed, trace=trace, max_steps=max_steps)
        self._newest: Simulation[Any] = self._outside
        self._start, self._seed, self._hosts, self._faults = start, seed, hosts, faults
        self._choose, self._max_steps = random.Random(f"fleet {seed}"), max_steps
        self.trace, self.loop = self._outside.trace, self._outside.host.loop
        self.note, self.report = self._outside.host.core.note, self._outside.host.watch.report
        self.loop.world.loses_signals = True
        self._server = Server(self.loop.world, self._choose)
        self.store = SqlStore(Link(self._server, "outside", self.loop))
        self.on_fault: Callable[[str, float], object] = lambda fault, seconds: None
        self.history: list[str] = []
        self._replicas: list[_Replica] = []
        self._version, self._until_fault = 0, self._gap()

    async def request(self, work: Callable[[Any], Awaitable[Any]]) -> Any:
        while True:
            if serving := [each for each in self._replicas if each.serving is not None]:
                task = await self._choose.choice(serving).take(work)
                if not (task.cancelled() or isinstance(task.exception(), StoreUnreachable)):
                    return task.result()
            await asyncio.sleep(_RETRY_AFTER)

    async def _play(self, scenario: Callable[[Request], Awaitable[T]]) -> T:
        for _ in range(self._hosts):
            self._add_replica()
        result = await scenario(self.request)
        self._hosts = self._faults = 0
        for replica in self._replicas:
            replica.told_to_stop.resolve(None)
        while self._replicas:
            await asyncio.sleep(1)
        return result

    def _add_replica(self) -> None:
        def process(serve: Callable[[System], Awaitable[None]]) -> Simulation[None]:
            self._newest = Simulation(serve, self._seed, 0, self.trace, None, self._max_steps, self._newest)
            return self._newest

        if self._hosts:
            self._replicas.append(_Replica(self._start, self._version, self._server, process))

    # Taking turns

    def run(self) -> T:
        with contextlib.closing(self._server.connection), self._outside.alive():
            try:
                while not self._outside.is_over:
                    self._take_a_turn()
                return self._outside.finish()
            finally:
                for replica in list(self._replicas):
                    self._remove(replica)

    def _take_a_turn(self) -> None:
        """The clock moves only when no process that can run has anything to do."""
        awake = {self._outside: None} | {each.process: each for each in self._replicas if not each.is_frozen}
        busy = [process for process in awake if process.is_busy]
        process = self._choose.choice(busy) if busy else min(awake, key=_next_wake)
        replica = awake[process]
        with running(process.host.loop):
            for _ in range(self._choose.choice((1, 3, 10, 50))):
                process.advance(1)
                self._until_fault -= 1
                if not (self._until_fault and process.is_busy):
                    break
            if replica and process.is_over:
                process.finish()
        if replica and process.is_over:
            self._remove(replica)
            self.note(f"{replica.name} has stopped")
        if not self._until_fault:
            self._until_fault = self._gap()
            well = [each for each in self._replicas if each.is_well]
            if well and len(self.history) < self._faults:
                self._harm(replica if replica in well else self._choose.choice(well))

    def _gap(self) -> int:
        return 1 + self._choose.randrange(self._choose.choice((100, 400, 1000, 2000)))

    def _harm(self, replica: _Replica) -> None:
        fault, seconds = self._choose.choice(FAULTS), self._choose.choice(_SECONDS)
        self.history.append(fault)
        self.note(
            f"{replica.name} is {fault}" + ("" if fault in ("killed", "replaced") else f" for {seconds:g} s")
        )
        self.on_fault(fault, seconds)
        if fault == "killed":
            with running(replica.loop):
                for moment in [moment for moment in replica.loop.moments if moment.lane == "store"]:
                    if self._choose.random() < 0.5:
                        moment.happen()
            self._remove(replica)
            self.loop.call_later(seconds, self._add_replica)
        elif fault == "replaced":
            self._version += 1
            self._add_replica()
            replica.told_to_stop.resolve(None)
        else:
            replica.is_frozen = fault == "frozen"
            replica.link.failing = {"cut off": 1, "half cut off": 0.5}.get(fault, 0)
            self.loop.call_later(seconds, self._heal, replica)

    def _heal(self, replica: _Replica) -> None:
        self.note(f"{replica.name} is well again")
        replica.is_frozen, replica.link.failing = False, 0

    def _remove(self, replica: _Replica) -> None:
        """What its `finally` blocks then do is neither stored nor told."""
        self._replicas.remove(replica)
        replica.link.failing = 1
        replica.link.close()
        core_of(self.trace).closed = True
        with running(replica.loop):
            replica.process.host.close()
        core_of(self.trace).closed = False


def _next_wake(process: Simulation[Any]) -> float:
    when = 0 if process.host.loop.settling else process.host.loop.next_timer()
    return float("inf") if when is None else when
