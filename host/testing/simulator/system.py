"""A `System` whose port is watched, and whose actors somebody else steps."""

import asyncio
from collections.abc import Callable
from typing import Any

from retinue.protocol.messages import ClosePool
from retinue.runs.core import RunCore
from retinue.system.core import SystemCore, Work
from retinue.system.port import Transport
from retinue.system.system import System
from retinue.testing.rules.watch import WatchedPort
from retinue.testing.simulator.loop import report, settle


class SimulatedCore(SystemCore):
    port: WatchedPort

    def __init__(self, grace: float, port: WatchedPort, transport: Transport) -> None:
        super().__init__(grace, port)
        self._transport, self.wound_down = transport, False
        self._dropped: list[tuple[Callable[..., object], tuple[Any, ...]]] = []

    def connect(self, loop: asyncio.AbstractEventLoop) -> Transport:
        return self._transport

    def when_dropped(self, handle: object, function: Callable[..., object], *args: Any) -> None:
        """Keeps the call for the end, so that the garbage collector has no say in a trace."""
        self._dropped.append((function, args))

    def own(self, work: Work) -> None:
        super().own(work)
        if isinstance(work, RunCore):
            self.port.follow(work)

    async def wind_down(self) -> None:
        """Stops what the scenario left running, and drops every handle. The actors should then be empty."""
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
        for pool in list(self.port.facts.open_pools):  # of a conversation that was left open
            self.port.send("composer", ClosePool(pool))
        await settle()
        self.port.check_at_end()
        if self.work or self.port.endpoints:
            report("system.no-leftovers", "all work has ended, and the host still holds some")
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
    def __init__(self, port: WatchedPort, transport: Transport) -> None:
        super().__init__()
        self._core = self.simulated = SimulatedCore(self._core.grace, port, transport)
