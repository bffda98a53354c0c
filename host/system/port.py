"""The host's mailbox: messages to and from the actors, handled on the event loop."""

import asyncio
import contextlib
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextvars import Context
from typing import Any, NamedTuple, Protocol, TypeVar

from loguru import logger
from msgspec.structs import replace

from retinue.protocol import messages as m
from retinue.protocol.text import describe
from retinue.system.future import Future, Promise, call_on
from retinue.system.world import this_process

T = TypeVar("T")

SLICE = 64
_ACTORS: tuple[m.Address, ...] = ("composer", "supervisor", "broker", "bus")
_RESTART_AFTER = 0.1


class SystemFailure(RuntimeError):
    """An actor failed while it had this request."""


class Transport(Protocol):
    """Carries messages to the actors: pykka threads, or the simulator's channels."""

    def start(self, address: m.Address) -> None: ...
    def post(self, receiver: m.Address, messages: list[m.ActorMessage]) -> None: ...
    def stop(self) -> None: ...
    def join(self, timeout: float) -> None: ...


class Endpoint(Protocol):
    """This is the host side of a run scope."""

    def receive(self, message: m.ActorMessage) -> None: ...
    def depends_on(self, scope: int) -> bool: ...
    def purge(self, reason: str) -> None: ...


class Ticket(NamedTuple):
    """This is a request that waits for its response, which `convert` makes into the promise's value."""

    scope: int
    promise: Promise[Any]
    convert: Callable[[Any], Any]
    if_closed: Any

    def resolve(self, response: Any) -> None:
        self.promise.fulfil(lambda: self.convert(response))


def _as_it_is(response: Any) -> Any:
    return response


class Port:
    transport: Transport

    def __init__(self) -> None:
        self.new_id = itertools.count(1).__next__
        self.endpoints: dict[int, Endpoint] = {}
        self.tickets: dict[int, Ticket] = {}
        self.closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._outbox: dict[m.Address, list[m.ActorMessage]] = defaultdict(list)
        self._inbox: deque[m.ActorMessage] = deque()
        self._process = this_process()

    @property
    def started(self) -> bool:
        return self._loop is not None

    @property
    def inherited(self) -> bool:
        """Whether it came by `fork()`, which copies none of its threads."""
        return self.started and self._process != this_process()

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            raise RuntimeError("this System or Host has not been started: use `async with` or `with`")
        if self._process != this_process():
            raise RuntimeError("this System was started before fork(): make a new one in the child process")
        return self._loop

    def open(self, loop: asyncio.AbstractEventLoop, transport: Transport) -> None:
        if self._loop is not None:
            raise RuntimeError("a System can be started only once")
        self._loop, self.transport, self._process = loop, transport, this_process()
        try:
            for address in _ACTORS:
                transport.start(address)
        except RuntimeError:  # the process is at its limit of threads
            self.close()
            raise

    def close(self) -> None:
        self.closed = True
        self._outbox.clear()
        self.transport.stop()
        for ticket in list(self.tickets):
            self._resolve_closed(ticket)

    # Out

    def send(self, receiver: m.Address, message: m.ActorMessage) -> None:
        """Sends a message, from the loop only. All that one turn sends a receiver goes in one mailbox put."""
        if self.closed:
            return
        if not self._outbox:
            self.loop.call_soon(self._flush, context=Context())
        self._outbox[receiver].append(message)

    def defer(self, function: Callable[..., object], *args: Any) -> None:
        """Calls a function on the loop later. It is for finalizers, which can run anywhere, at any time."""
        if self._loop and not (self.closed or self.inherited):
            with contextlib.suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(function, *args)

    def request(
        self, receiver: m.Address, query: m.Query, if_closed: Any, convert: Callable[[Any], T] = _as_it_is
    ) -> Future[T]:
        """Sends a query from any thread, and gives the future of `convert(response)`."""
        promise: Promise[T] = Promise(self.loop)
        query = replace(query, ticket=query.ticket or self.new_id())
        self.tickets[query.ticket] = Ticket(query.scope, promise, convert, if_closed)
        if self.closed or not call_on(self.loop, self.send, receiver, query):
            self._resolve_closed(query.ticket)
        return promise

    def hand_over(self, take: Callable[[Promise[T]], None], if_closed: T) -> Future[T]:
        """Has `take` resolve a promise on the loop, unless the system closes first. It is thread-safe."""
        promise: Promise[T] = Promise(self.loop)
        ticket = self.new_id()
        self.tickets[ticket] = Ticket(0, promise, _as_it_is, if_closed)

        def arrive() -> None:
            if self.tickets.pop(ticket, None):
                take(promise)

        if self.closed or not call_on(self.loop, arrive):
            self._resolve_closed(ticket)
        return promise

    def _resolve_closed(self, ticket: int) -> None:
        if waiting := self.tickets.pop(ticket, None):
            waiting.resolve(waiting.if_closed)

    def _flush(self) -> None:
        outbox, self._outbox = self._outbox, defaultdict(list)
        for receiver, messages in outbox.items():
            self.transport.post(receiver, messages)

    # In

    def deliver(self, messages: Iterable[m.ActorMessage]) -> None:
        idle = not self._inbox
        self._inbox.extend(messages)
        if idle:
            self._handle_some()

    def _handle_some(self) -> None:
        """Handles one slice, so that a wide fan-out never stalls the loop or piles up quick children."""
        inbox = self._inbox
        try:
            for _ in range(min(SLICE, len(inbox))):
                self._handle(inbox.popleft())
        finally:
            if inbox:
                self.loop.call_soon(self._handle_some)

    def _handle(self, message: m.ActorMessage) -> None:
        try:
            if isinstance(message, m.QueryResult):
                self._respond(message)
            elif isinstance(message, m.Fault):
                self._fault(message)
            elif endpoint := self.endpoints.get(message.scope):
                endpoint.receive(message)
        except Exception as error:
            logger.exception("The host failed on {}", message)
            self._fail(message.scope, describe(error))

    def _respond(self, response: m.QueryResult) -> None:
        if ticket := self.tickets.pop(response.ticket, None):
            ticket.resolve(response.value)
        elif isinstance(response, m.Turns):  # whoever asked for them has been told of a failure
            self.send("bus", m.Restore(response.scope, response.value))

    # Supervision

    def _fault(self, fault: m.Fault) -> None:
        logger.error("The {} failed on {}\n{}", fault.actor, fault.cause, fault.traceback)
        reason = f"the {fault.actor} failed with {fault.error}"
        if any(fault.kind == kind.__name__ for kind in m.REPEATABLE):  # the actor has tried it again
            self._fail_tickets(fault.scope, reason)
            return
        if fault.actor == "bus":
            self.send("bus", m.Disown(fault.scope))
        elif fault.scope not in self.endpoints:
            self.send("composer", m.Purge(fault.scope, reason))
        self._fail(fault.scope, reason)

    def _fail(self, scope: int | None, reason: str) -> None:
        """Fails what depends on a scope, or with `None` everything that is under way."""
        for endpoint in list(self.endpoints.values()):
            if scope is None or endpoint.depends_on(scope):
                endpoint.purge(reason)
        self._fail_tickets(scope, reason)

    def _fail_tickets(self, scope: int | None, reason: str) -> None:
        for key, ticket in list(self.tickets.items()):
            if ticket.scope and scope in (None, ticket.scope):
                del self.tickets[key]
                ticket.promise.fail(SystemFailure(reason))

    def actor_died(self, address: m.Address) -> None:
        """Restarts the actor. Work under way fails, since the application may have called `stop_all()`."""
        if not self.closed:
            logger.error("The {}'s thread has stopped", address)
            self._fail(None, f"the {address}'s thread stopped")
            self._restart(address)

    def _restart(self, address: m.Address) -> None:
        try:
            if not self.closed:
                self.transport.start(address)
        except RuntimeError:  # the process is at its limit of threads
            self.loop.call_later(_RESTART_AFTER, self._restart, address)
