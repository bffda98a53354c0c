"""The host's mailbox: messages to and from the actors, handled on the event loop."""

import asyncio
import contextlib
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from loguru import logger
from msgspec.structs import replace

from retinue.protocol import messages as m
from retinue.protocol.text import describe
from retinue.system.future import Future, Promise, call_on

T = TypeVar("T")

LINGER = 0.05
SLICE = 64
LAST_WORDS = 4096


class SystemFailure(RuntimeError):
    """An actor failed while it had this request."""


class Transport(Protocol):
    """Carries messages to the actors: pykka threads, or the simulator's channels."""

    def start(self, addresses: Iterable[m.Address]) -> None: ...
    def post(self, receiver: m.Address, messages: list[m.ActorMessage]) -> None: ...
    def stop(self) -> None: ...
    def join(self, timeout: float) -> None: ...


class Endpoint(Protocol):
    """The host side of a run scope."""

    def receive(self, message: m.ActorMessage) -> None: ...
    def depends_on(self, scope: int) -> bool: ...
    def fail(self, reason: str) -> None: ...


@dataclass(slots=True)
class Ticket:
    scope: int
    promise: Promise[Any]
    convert: Callable[[Any], Any] | None
    if_closed: Any

    def resolve(self, value: Any) -> None:
        try:
            self.promise.resolve(self.convert(value) if self.convert else value)
        except Exception as refusal:
            self.promise.fail(refusal)


@dataclass(slots=True)
class LastWord:
    receiver: m.Address
    message: m.ActorMessage
    repeated: bool = False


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
        self._last_words: deque[LastWord] = deque(maxlen=LAST_WORDS)
        self._flush_is_due = False
        self._linger: asyncio.TimerHandle | None = None
        self._down: list[m.Address] = []
        self._purges: dict[int, m.Purge] = {}

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            raise RuntimeError(
                "this System has not been started: use `async with System()` or `with System()`"
            )
        return self._loop

    def open(self, loop: asyncio.AbstractEventLoop, transport: Transport) -> None:
        if self._loop is not None:
            raise RuntimeError("a System can be started only once")
        self._loop, self.transport = loop, transport
        transport.start(("composer", "supervisor", "broker", "bus"))

    def close(self) -> None:
        self.closed = True
        self._outbox.clear()
        if self._linger:
            self._linger.cancel()
        self.transport.stop()
        for ticket in list(self.tickets):
            self._resolve_closed(ticket)

    # Out

    def send(self, receiver: m.Address, message: m.ActorMessage) -> None:
        """On the loop only. All that one turn of the loop sends a receiver goes in one mailbox put."""
        if self.closed:
            return
        self._outbox[receiver].append(message)
        if not self._flush_is_due:
            self._flush_is_due = True
            self.loop.call_soon(self._flush)

    def send_unhurried(self, receiver: m.Address, message: m.ActorMessage) -> None:
        """For a message that only frees memory: it waits a moment for another, to share its wake-up."""
        if self.closed:
            return
        self._outbox[receiver].append(message)
        if self._linger is None and not self._flush_is_due:
            self._linger = self.loop.call_later(LINGER, self._stop_lingering)

    def forget(self, receiver: m.Address, message: m.ActorMessage) -> None:
        """Tell an actor to drop what it has of a scope."""
        self.keep_to_repeat(receiver, message)
        self.send_unhurried(receiver, message)

    def keep_to_repeat(self, receiver: m.Address, message: m.ActorMessage) -> None:
        """For a last word, whose loss nobody would notice. The latest are said again after a fault."""
        self._last_words.append(LastWord(receiver, message))

    def _stop_lingering(self) -> None:
        self._linger = None
        self._flush()

    def defer(self, function: Callable[..., object], *args: Any) -> None:
        """For finalizers, which can run on any thread and in the middle of anything."""
        if self._loop and not self.closed:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(function, *args)

    def request(
        self,
        receiver: m.Address,
        build: Callable[[int], m.ActorMessage],
        if_closed: Any,
        convert: Callable[[Any], T] | None = None,
    ) -> Future[T]:
        """From any thread. `build` makes the message for a ticket, and `convert` sees the response."""
        promise: Promise[T] = Promise(self.loop)
        ticket = self.new_id()
        message = build(ticket)
        self.tickets[ticket] = Ticket(message.scope, promise, convert, if_closed)
        if self.closed or not call_on(self.loop, self._send_request, receiver, message):
            self._resolve_closed(ticket)
        return promise

    def hand_over(self, take: Callable[[Promise[T]], None], if_closed: T) -> Future[T]:
        """From any thread: `take` gets the promise on the loop, unless the system closes first."""
        promise: Promise[T] = Promise(self.loop)
        ticket = self.new_id()
        self.tickets[ticket] = Ticket(0, promise, None, if_closed)

        def arrive() -> None:
            if self.tickets.pop(ticket, None):
                take(promise)

        if self.closed or not call_on(self.loop, arrive):
            self._resolve_closed(ticket)
        return promise

    def _send_request(self, receiver: m.Address, message: m.ActorMessage) -> None:
        self.revive()
        self.send(receiver, message)

    def _resolve_closed(self, ticket: int) -> None:
        if waiting := self.tickets.pop(ticket, None):
            waiting.resolve(waiting.if_closed)

    def _flush(self) -> None:
        self._flush_is_due = False
        if not self._down:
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
        """A wide fan-out starts in slices. The loop stays responsive, and quick children never pile up."""
        inbox = self._inbox
        try:
            for _ in range(min(SLICE, len(inbox))):
                self._handle(inbox.popleft())
        finally:
            if inbox:
                self.loop.call_soon(self._handle_some)

    def _handle(self, message: m.ActorMessage) -> None:
        try:
            if isinstance(message, m.Response):
                self._respond(message)
            elif isinstance(message, m.Fault):
                self._fault(message)
            elif isinstance(message, m.Purge):
                if self._purges.get(message.scope) == message:
                    del self._purges[message.scope]
            elif endpoint := self.endpoints.get(message.scope):
                endpoint.receive(message)
        except Exception as error:
            logger.exception("The host failed on {}", message)
            self._fail(message.scope, describe(error))

    def _respond(self, response: m.Response) -> None:
        if ticket := self.tickets.pop(response.ticket, None):
            ticket.resolve(response.value)
        elif isinstance(response, m.Deliverables):
            # Its request failed. If that was over a lost withdrawal, it holds what a call has said.
            said = {word.message.operation for word in self._last_words if isinstance(word.message, m.Settle)}
            unsaid = tuple(turn for turn in response.value if dict(turn.extras).get("operation") not in said)
            self.send("bus", m.Restore(response.scope, unsaid))

    # Supervision

    def _fault(self, fault: m.Fault) -> None:
        logger.error("The {} failed on {}\n{}", fault.actor, fault.cause, fault.traceback)
        reason = f"the {fault.actor} failed with {fault.error}"
        if fault.purge is None:
            self._fail(fault.scope, reason)
        elif not fault.purge.retried:
            self.send("composer", replace(fault.purge, retried=True))
        else:  # its operations may stay open, so nobody may go on waiting for them
            self._fail_tickets(fault.purge.bus, reason)

    def purge(self, purge: m.Purge) -> None:
        """It is kept until it comes back, since a thread may die while it is on its way."""
        self._purges[purge.scope] = purge
        self.send("composer", purge)

    def _fail(self, scope: int | None, reason: str) -> None:
        """Fail what depends on a scope, or with `None` everything that is under way."""
        if scope is not None and scope not in self.endpoints and scope not in self._purges:
            self.purge(m.Purge(scope))
        for word in self._last_words:
            # Once for a fault, since it may be what the handler fails on.
            about = (word.message.scope, getattr(word.message, "bus", 0))
            if scope is None or (scope in about and not word.repeated):
                word.repeated = word.repeated or scope is not None
                self.send(word.receiver, word.message)
        for endpoint in list(self.endpoints.values()):
            if scope is None or endpoint.depends_on(scope):
                endpoint.fail(reason)
        self._fail_tickets(scope, reason)

    def _fail_tickets(self, scope: int | None, reason: str) -> None:
        for key, ticket in list(self.tickets.items()):
            if ticket.scope and scope in (None, ticket.scope):
                del self.tickets[key]
                ticket.promise.fail(SystemFailure(reason))

    def actor_died(self, address: m.Address) -> None:
        """Its mailbox is lost. It is replaced only when new work comes, so `stop_all()` leaves no thread."""
        if not self.closed:
            logger.error("The {}'s thread has stopped", address)
            self._down.append(address)
            for purge in self._purges.values():
                self.send("composer", purge)
            self._fail(None, f"the {address}'s thread stopped")

    def revive(self) -> None:
        if self._down and not self.closed:
            down, self._down = self._down, []
            self.transport.start(down)
            self._flush()
