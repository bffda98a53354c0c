"""A `System` whose port is watched, and whose actors somebody else steps."""

import asyncio
from collections.abc import Callable
from typing import Any

from retinue.protocol.messages import ActorMessage, Address, ClosePool
from retinue.runs.core import RunCore
from retinue.system.core import SystemCore, Work
from retinue.system.port import Port, Transport
from retinue.system.system import System
from retinue.testing.rules.watch import Watch
from retinue.testing.simulator.loop import settle
from retinue.testing.simulator.trace import Steps


class WatchedPort(Port):
    def __init__(self) -> None:
        super().__init__()
        self.watch = Watch(self)

    def send(self, receiver: Address, message: ActorMessage) -> None:
        if not self.closed:
            self.watch.see(message)
        super().send(receiver, message)

    def _handle(self, message: ActorMessage) -> None:
        if not self.closed:
            self.watch.see(message)
        super()._handle(message)

    def actor_died(self, address: Address) -> None:
        self.watch.facts.deaths.append(address)
        super().actor_died(address)

    def _fail(self, scope: int | None, reason: str) -> None:
        facts = self.watch.facts
        if scope is not None and not self.closed and not any(fault.error in reason for fault in facts.faults):
            facts.host_errors.append(reason)
        super()._fail(scope, reason)


class SimulatedCore(SystemCore):
    port: WatchedPort

    def __init__(self, grace: float, transport: Transport, steps: Steps) -> None:
        super().__init__(grace, WatchedPort())
        self._transport, self._steps, self.watch = transport, steps, self.port.watch
        self._dropped: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self.wound_down = False

    def connect(self, loop: asyncio.AbstractEventLoop) -> Transport:
        return self._transport

    def when_dropped(self, handle: object, function: Callable[..., object], *args: Any) -> None:
        """Kept for the end, so that the garbage collector has no say in a trace."""
        self._dropped.append((function, args))

    def own(self, work: Work) -> None:
        super().own(work)
        if isinstance(work, RunCore):
            self.watch.follow(work)

    def note(self, text: str) -> None:
        self._steps.add(asyncio.get_running_loop().time(), "host", "host", text)

    async def wind_down(self) -> None:
        """Stop what the scenario left running, and drop every handle. The actors should then be empty."""
        if self.closing:
            return
        self.closing = True
        for work in list(self.work):
            work.shut_down()
        await settle()
        if self.work:
            await asyncio.sleep(self.grace)
            await settle()
        if self.has_stragglers():
            self.abort()
            return
        for function, args in self._dropped:
            function(*args)
        for pool in list(self.watch.facts.open_pools):  # of a conversation that was left open
            self.port.send("composer", ClosePool(pool))
        await settle()
        self.watch.at_end()
        if self.work or self.port.endpoints:
            self.watch.report("system.no-leftovers", "all work has ended, and the host still holds some")
        self.wound_down = True

    def has_stragglers(self) -> bool:
        """Whether the scenario's own code has outlasted the grace."""
        scopes: list[Any] = list(self.port.endpoints.values())
        return any(child.is_busy for scope in scopes for child in scope.children.values()) or any(
            isinstance(work, RunCore)
            and (not work.over or work.holds > sum(scope.run is work and scope.is_open for scope in scopes))
            for work in self.work
        )


class SimulatedSystem(System):
    def __init__(self, transport: Transport, steps: Steps) -> None:
        super().__init__()
        self._core = self.simulated = SimulatedCore(self._core.grace, transport, steps)
