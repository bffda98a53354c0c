"""`simulate_fleet`: several processes on one store and one clock, and what goes wrong with them."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from retinue.stores.base import Store, StoreUnreachable
from retinue.stores.sql_store import SqlStore
from retinue.system.future import Promise
from retinue.system.system import System
from retinue.testing.simulator.database import Link, Server
from retinue.testing.simulator.simulation import Simulation, check_count
from retinue.testing.simulator.trace import Trace
from retinue.testing.simulator.world import VirtualWorld

T = TypeVar("T")
Request = Callable[[Callable[[Any], Awaitable[Any]]], Awaitable[Any]]
Start = Callable[[System, Store, int], contextlib.AbstractAsyncContextManager[Any]]

FAULTS = ("killed", "frozen", "cut off", "half cut off", "replaced")
_LEASE = 10.0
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
    return Fleet(scenario, replica, VirtualWorld(seed, trace), hosts, faults).run()


class _Replica(Simulation[None]):
    """One process of a fleet. `serving` is what the application gave, while it takes requests."""

    def __init__(self, start: Start, version: int, server: Server, name: str) -> None:
        super().__init__(
            lambda system: self._serve(start(system, SqlStore(self.link), version)), server.world
        )
        self.name, self.is_frozen = name, False
        self.link: Link = Link(server, name)
        self.serving: Any = None
        self.told_to_stop: Promise[None] = Promise(None)
        self._requests: list[asyncio.Task[Any]] = []

    @property
    def is_well(self) -> bool:
        return not (self.is_frozen or self.link.failing or self.told_to_stop.done())

    async def _serve(self, application: contextlib.AbstractAsyncContextManager[Any]) -> None:
        async with application as self.serving:
            await self.told_to_stop
            self.serving = None
            for task in self._requests:
                task.cancel()
            await asyncio.gather(*self._requests, return_exceptions=True)

    def take(self, work: Callable[[Any], Awaitable[T]]) -> "Promise[asyncio.Task[T]]":
        async def handle() -> T:
            return await work(self.serving)

        ended: Promise[asyncio.Task[T]] = Promise(None)
        self._requests.append(task := self.loop.create_task(handle()))
        task.add_done_callback(self._requests.remove)
        task.add_done_callback(ended.resolve)
        return ended

    def heal(self) -> None:
        self.loop.note(f"{self.name} is well again")
        self.is_frozen, self.link.failing = False, 0

    def close(self) -> None:
        """Ends the process. What its `finally` blocks do is not stored."""
        self.link.failing = 1
        self.link.close()
        super().close()


class Fleet(Generic[T]):
    """The scenario has a process of its own, which nothing disturbs. So has `store`.

    `on_fault(fault, seconds)` is told of each fault as it begins, and `history` has them all.
    """

    def __init__(
        self,
        scenario: Callable[[Request], Awaitable[T]],
        start: Start,
        world: VirtualWorld,
        hosts: int,
        faults: int,
    ) -> None:
        check_count("hosts", hosts, 1)
        check_count("faults", faults, 0)
        self._outside = Simulation(lambda _: self._play(scenario), world)
        self.trace, self.loop, self._choose = world.trace, self._outside.loop, world.choose
        self._start, self._hosts, self._faults = start, hosts, faults
        world.loses_signals = True
        self.server = Server(world, _LEASE, loss=self._choose.choice((0, 0, 0.3, 1)))
        self.store = SqlStore(Link(self.server, "outside"))
        self.on_fault: Callable[[str, float], object] = lambda fault, seconds: None
        self.history: list[str] = []
        self.replicas: list[_Replica] = []
        self._numbers, self._until_fault = itertools.count(1), self._gap()

    async def request(self, work: Callable[[Any], Awaitable[Any]]) -> Any:
        while True:
            if serving := [each for each in self.replicas if each.serving is not None]:
                task = await self._choose.choice(serving).take(work)
                if not (task.cancelled() or isinstance(task.exception(), StoreUnreachable)):
                    return task.result()
            await asyncio.sleep(_RETRY_AFTER)

    async def _play(self, scenario: Callable[[Request], Awaitable[T]]) -> T:
        for _ in range(self._hosts):
            self._add_replica()
        result = await scenario(self.request)
        self._hosts = self._faults = 0
        for replica in self.replicas:
            replica.told_to_stop.resolve(None)
        while self.replicas:
            await asyncio.sleep(1)
        return result

    def _add_replica(self) -> None:
        if self._hosts:
            version, name = self.history.count("replaced"), f"host {next(self._numbers)}"
            self.replicas.append(_Replica(self._start, version, self.server, name))

    def _remove(self, replica: _Replica) -> None:
        self.replicas.remove(replica)
        replica.close()

    def run(self) -> T:
        with self._outside.alive():
            try:
                while not self._outside.is_over:
                    self._take_a_turn()
                return self._outside.finish()
            finally:
                for replica in self.replicas:
                    replica.close()

    def _take_a_turn(self) -> None:
        """Advances one process. The clock moves only when none that can run has anything to do."""
        awake: list[Simulation[Any]] = [
            self._outside,
            *(each for each in self.replicas if not each.is_frozen),
        ]
        if busy := [process for process in awake if process.is_busy]:
            process = self._choose.choice(busy)
            before = process.step
            process.advance(min(self._choose.choice((1, 3, 10, 50)), self._until_fault), may_rest=False)
            self._until_fault -= process.step - before
        else:
            process = min(awake, key=lambda each: 0 if each.loop.settling else each.loop.next_timer())
            process.advance(1)
        if isinstance(process, _Replica) and process.is_over:
            process.finish()
            self._remove(process)
            self.loop.note(f"{process.name} has stopped")
        if not self._until_fault:
            self._until_fault = self._gap()
            well = [each for each in self.replicas if each.is_well]
            if well and len(self.history) < self._faults:
                self._harm(next((each for each in well if each is process), self._choose.choice(well)))

    def _gap(self) -> int:
        return 1 + self._choose.randrange(self._choose.choice((100, 400, 1000, 2000)))

    def _harm(self, replica: _Replica) -> None:
        fault, seconds = self._choose.choice(FAULTS), self._choose.choice(_SECONDS)
        self.history.append(fault)
        how_long = "" if fault in ("killed", "replaced") else f" for {seconds:g} s"
        self.loop.note(f"{replica.name} is {fault}{how_long}")
        self.on_fault(fault, seconds)
        if fault == "killed":
            replica.cut_short()
            self._remove(replica)
            self.loop.call_later(seconds, self._add_replica)
        elif fault == "replaced":
            self._add_replica()
            replica.told_to_stop.resolve(None)
        else:
            replica.is_frozen = fault == "frozen"
            replica.link.failing = {"cut off": 1, "half cut off": 0.5}.get(fault, 0)
            self.loop.call_later(seconds, replica.heal)
