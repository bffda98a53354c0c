"""A `System` whose port is watched, and whose actors somebody else steps."""

import asyncio
from collections.abc import Callable
from typing import Any

from retinue.protocol.messages import ActorMessage, Address, ClosePool
from retinue.runs.run import Run
from retinue.system.port import Port, Transport
from retinue.system.system import System, Work
from retinue.testing.rules.watch import Watch
from retinue.testing.simulator.loop import settle
from retinue.testing.simulator.trace import Trace


class WatchedPort(Port):
    def __init__(self) -> None:
        super().__init__()
        self.watch = Watch(self)

    def send(self, receiver: Address, message: ActorMessage) -> None:
        if not self.closed:
            self.watch.see(message)
        super().send(receiver, message)

    def send_unhurried(self, receiver: Address, message: ActorMessage) -> None:
        if not self.closed:
            self.watch.see(message)
        super().send_unhurried(receiver, message)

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


class SimulatedSystem(System):
    _port: WatchedPort

    def __init__(self, transport: Transport, trace: Trace) -> None:
        super().__init__()
        self._port = WatchedPort()
        self._transport, self._trace, self._watch = transport, trace, self._port.watch
        self._dropped: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self._wound_down = False

    def _connect(self, loop: asyncio.AbstractEventLoop) -> Transport:
        return self._transport

    def _when_dropped(self, handle: object, function: Callable[..., object], *args: Any) -> None:
        """Kept for the end, so that the garbage collector has no say in a trace."""
        self._dropped.append((function, args))

    def _own(self, work: Work) -> None:
        super()._own(work)
        if isinstance(work, Run):
            self._watch.follow(work)

    def _note(self, text: str) -> None:
        self._trace._add(self.loop.time(), "host", "host", text)

    async def _wind_down(self) -> None:
        """Stop what the scenario left running, and drop every handle. The actors should then be empty."""
        if self._closing:
            return
        self._closing = True
        self._port.revive()
        for work in list(self._work):
            work._shut_down()
        await settle()
        if self._work:
            await asyncio.sleep(self._grace)
            await settle()
        if self._has_stragglers():
            self._abort()
            return
        for function, args in self._dropped:
            function(*args)
        for pool in list(self._watch.facts.open_pools):  # of a conversation that was left open
            self._port.send("composer", ClosePool(pool))
        await settle()
        while self._port._down or self._port._outbox:
            self._port.revive()
            self._port._flush()
            await settle()
        self._watch.at_end()
        if self._work or self._port.endpoints:
            self._watch.report("system.no-leftovers", "all work has ended, and the host still holds some")
        self._wound_down = True

    def _has_stragglers(self) -> bool:
        """Whether the scenario's own code has outlasted the grace."""
        scopes: list[Any] = list(self._port.endpoints.values())
        return any(child._is_busy() for scope in scopes for child in scope.children.values()) or any(
            isinstance(work, Run) and (not work._over or work._holds > self._scopes_holding(work, scopes))
            for work in self._work
        )

    @staticmethod
    def _scopes_holding(run: Run, scopes: list[Any]) -> int:
        return sum(scope.run is run and scope._is_open for scope in scopes)
