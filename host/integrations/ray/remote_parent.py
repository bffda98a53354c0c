"""On a worker, the run that stands for a child's parent. The real one has the caps, hooks and policies."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Awaitable
from functools import partial
from typing import Any

from msgspec.structs import replace

from retinue.integrations.ray import wire
from retinue.integrations.ray.policies import Inherited, SharedPolicy, Terms
from retinue.integrations.ray.services import Services, who
from retinue.protocol import AnyEvent, Log, RunEnded, RunResult, RunStarted, Spent, Subagent, Token
from retinue.protocol.records import CallDenied, Payload
from retinue.protocol.spend import add_spent, spent_beyond
from retinue.protocol.text import describe
from retinue.runs.budget import Budget, Cap, Ledger
from retinue.runs.core import RunCore, current_core
from retinue.runs.gate import Gate
from retinue.runs.hooks import Hooks
from retinue.runs.run import Run
from retinue.system.future import Promise
from retinue.system.handle import core_of
from retinue.tools.approvals import Answer, PermissionRequest

TOKEN_LINGER = 0.02  # seconds for which tokens gather, so that they share a Ray call
_NO_TICKET = -1


class Closed(Exception):
    """The child has drained, so its parent takes no more requests."""


class Connection:
    """One child's way to its parent. `unreported` collects its spend and new agents for the next message."""

    def __init__(self, key: int, outbox: wire.Outbox) -> None:
        self.tell: wire.Parent = wire.stub(self._send)
        self.tell_soon: wire.Parent = wire.stub(partial(self._send, linger=TOKEN_LINGER))
        self.request: Services = wire.stub(self._request)
        self.unreported = Ledger(None)
        self._key, self._outbox, self._is_closed = key, outbox, False
        self._tickets = itertools.count()
        self._requests: dict[int, Promise[Any]] = {}

    def answer(self, ticket: int, value: Any, fault: str | None) -> None:
        if promise := self._requests.get(ticket):
            if fault is None:
                promise.resolve(value)
            else:
                promise.fail(RuntimeError(fault))

    def close(self) -> None:
        self._is_closed = True
        for promise in self._requests.values():
            promise.fail(Closed())

    def _send(self, method: str, arguments: tuple[Any, ...], linger: float = 0) -> None:
        if self._is_closed:
            return
        if (ledger := self.unreported).spent or ledger.agents:
            charge, ledger.spent, ledger.agents = (ledger.spent, ledger.agents), None, 0
            self.tell.on_charged(*charge)
        self._outbox.put(self._key, method, arguments, linger)

    async def _request(self, service: str, arguments: tuple[Any, ...]) -> Any:
        """Asks the parent for a service. Cancelling this cancels the parent's work on it."""
        if self._is_closed:
            raise Closed
        self.tell.on_request(ticket := next(self._tickets), service, arguments)
        promise = self._requests[ticket] = Promise[Any](None)
        try:
            return await promise
        except asyncio.CancelledError:
            self.tell.on_release(ticket)
            raise
        finally:
            del self._requests[ticket]


class RemoteParent(RunCore):
    """A run with no body. Whatever a child takes from its parent, it takes over the connection."""

    def __init__(self, connection: Connection, start: wire.Start) -> None:
        self._connection = connection
        hooks = tuple(self._hooks(*each) for each in enumerate(start.hooks))
        super().__init__(gate=_Gate(connection), hooks=hooks)
        if start.policies:
            self.shared.guard = Inherited([self._policy(*each) for each in enumerate(start.policies)])
        self.ledger = connection.unreported
        self._headcount = above = self.ledger.parent = Ledger(None)
        for index, budget in enumerate(start.budgets):
            above.parent = Ledger(None)
            above = above.parent
            above.cap = _Cap(budget, index, connection)
        self.catch_up(start.standing)
        self.stream.backlog = None
        self.stream.listen(self._relay)

    def catch_up(self, standing: wire.Standing) -> None:
        for cap, counted in zip(self.ledger.caps(), standing.counted, strict=True):
            if counted:  # this copy may be ahead, by spend that is still on its way to the parent
                cap.counted = add_spent(cap.counted, spent_beyond(counted, cap.counted))
        if standing.agents:
            left, limit = standing.agents
            self._headcount.limit_to(Budget(max_agents=limit))
            self._headcount.agents = limit - left + self.ledger.agents

    def record(self, payload: Payload) -> None:
        if isinstance(payload, CallDenied):  # the top of a tree records the denials of all
            self._connection.tell.on_denied(payload.denial)

    def _relay(self, event: AnyEvent) -> None:
        innermost = event = event.inner if isinstance(event, Subagent) else event
        if isinstance(event, RunStarted | RunEnded):  # the proxy has its own
            return
        while isinstance(innermost, Subagent):
            innermost = innermost.inner
        parent = self._connection.tell_soon if isinstance(innermost, Token) else self._connection.tell
        try:
            parent.on_event(event)
        except Exception as error:
            parent.on_event(Log("error", f"A {innermost.type} event could not be sent: {describe(error)}"))

    def _hooks(self, index: int, names: list[str]) -> Hooks:
        async def call(name: str, *given: Any) -> Any:
            run = current_core()
            if given and isinstance(given[0], Run):
                run, given = core_of(given[0]), given[1:]
            arguments = [
                replace(each, output=None) if isinstance(each, RunResult) else each for each in given
            ]
            return await self._connection.request.call_hook(index, name, who(run), arguments)

        hooks: dict[str, Any] = {name: partial(call, name) for name in names}
        return Hooks(**hooks, timeout=math.inf)  # the parent keeps the time

    def _policy(self, index: int, terms: Terms) -> SharedPolicy:
        async def permit(asked: PermissionRequest) -> Answer:
            return await self._connection.request.permit(index, who(current_core()), asked)

        return SharedPolicy(terms, partial(self._connection.request.grants, index), permit)


class _Cap(Cap):
    """A cap of the parent's, counted here too so that a run sees at once when its own spend reaches it."""

    def __init__(self, budget: Budget, index: int, connection: Connection) -> None:
        super().__init__(budget)
        self._index, self._connection = index, connection

    async def reserve(self, size: int) -> float:
        return await _ticket_of(self._connection.request.reserve(self._index, size))

    def learn(self, size: int, spent: Spent | None) -> None:
        self._connection.tell.on_priced(self._index, size, spent)

    def release(self, reserved: float) -> None:
        self._connection.tell.on_release(int(reserved))


class _Gate(Gate):
    """Each model request waits here for the parent, which alone knows the tree's spend, stops and limit."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(limit=0)  # so that `try_enter` never lets one by
        self._connection = connection
        self._tickets: list[int] = []

    async def enter(self, party: object = None) -> None:
        self._tickets.append(await _ticket_of(self._connection.request.take_turn()))

    def leave(self) -> None:
        self._connection.tell.on_release(self._tickets.pop())


async def _ticket_of(request: Awaitable[int]) -> int:
    """Waits for a ticket. If the connection closes, the caller goes on to find itself stopped."""
    with contextlib.suppress(Closed):
        return await request
    return _NO_TICKET
