"""`CompletionBus`: the host's handle on one conversation's bus."""

from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from retinue.protocol import Deliverable, Operation
from retinue.protocol import messages as m
from retinue.system.future import Future
from retinue.system.system import System


class OperationRefused(Exception):
    """The id is already open, or the bus is full."""


class BusListener(Protocol):
    """A run scope that delegates on this bus."""

    unheard: dict[str, Deliverable]

    def drained(self, deliverable: Deliverable) -> None: ...


class CompletionBus:
    """Promised work and the turns that it produces, shared by a conversation's successive runs.

    Every method may be called from any thread.
    """

    def __init__(self, system: System, *, max_outstanding: int = 16) -> None:
        if max_outstanding < 1:
            raise ValueError(f"max_outstanding must be at least 1, not {max_outstanding!r}")
        self._system, self._limit = system, max_outstanding
        self._id = system._port.new_id()
        self._used = False  # until then it is known to be quiet, and a loop need not ask
        self._listeners: list[BusListener] = []

    def open(self, id: str, kind: str, label: str = "") -> Future[None]:
        """Promise work. The future raises `OperationRefused` for a duplicate id or a full bus."""
        _require_text(id=id, kind=kind, label=label)
        operation = Operation(id, kind, label)
        return self._request(
            lambda ticket: m.OpenOperation(self._id, ticket, operation, self._limit),
            "the system is closed",
            _raise_if,
        )

    def settle(
        self, id: str, deliverable: Deliverable | None = None, *, collected: bool = False
    ) -> Future[bool]:
        """Close an operation and queue its turn. False if it was not open.

        With `collected` the answer has gone another way: nothing is queued, and what was is withdrawn.
        """
        _require_text(id=id)
        turn = None if deliverable is None else _checked(deliverable)
        return self._request(lambda ticket: m.Settle(self._id, id, turn, collected, ticket=ticket), False)

    def push(self, deliverable: Deliverable) -> Future[bool]:
        """Queue news that no run waits for. False if it has no kind or no text."""
        turn = _checked(deliverable)
        return self._request(lambda ticket: m.Push(self._id, turn, ticket=ticket), False)

    def drain(self) -> Future[tuple[Deliverable, ...]]:
        """Empty the queue, in order of arrival."""
        return self._request(lambda ticket: m.Drain(self._id, ticket), (), self._tell_listeners)

    def quiet(self) -> Future[bool]:
        """Whether nothing is open and nothing is queued."""
        return self._request(lambda ticket: m.IsQuiet(self._id, ticket), True)

    def wait(self) -> Future[bool]:
        """Resolves as True once the bus is quiet, or as False once there is something to drain."""
        return self._request(lambda ticket: m.IsQuiet(self._id, ticket, wait=True), True)

    def operations(self) -> Future[tuple[Operation, ...]]:
        """What is open."""
        return self._request(lambda ticket: m.ListOperations(self._id, ticket), ())

    def close_all(self) -> Future[None]:
        """Stop waiting for what is open, and keep the queue."""
        return self._request(lambda ticket: m.CloseAll(self._id, ticket=ticket), None, _nothing)

    def clear(self) -> Future[None]:
        """Forget both what is open and what is queued."""
        return self._request(lambda ticket: m.Clear(self._id, ticket), None, _nothing)

    def _request(
        self,
        build: Callable[[int], m.ActorMessage],
        if_closed: Any,
        convert: Callable[[Any], Any] | None = None,
    ) -> Future[Any]:
        self._use()
        return self._system._port.request("bus", build, if_closed, convert)

    def _use(self) -> None:
        if not self._used:
            self._used = True
            self._system._when_dropped(self, self._system._port.forget, "bus", m.Clear(self._id))

    def _tell_listeners(self, deliverables: tuple[Deliverable, ...]) -> tuple[Deliverable, ...]:
        for deliverable in deliverables:
            for listener in self._listeners:
                listener.drained(deliverable)
        return deliverables


def _require_text(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, str):
            raise TypeError(f"{name} must be text, not {type(value).__name__}")


def _checked(turn: Deliverable) -> Deliverable:
    """On the caller's side, where a mistake stops no children. `extras` may be given as a mapping."""
    if not isinstance(turn, Deliverable):
        raise TypeError(f"deliverable must be a Deliverable, not {type(turn).__name__}")
    _require_text(kind=turn.kind, head=turn.head, body=turn.body, tail=turn.tail)
    try:
        extras = msgspec.convert(list(dict(turn.extras).items()), tuple[tuple[str, str], ...])
    except (TypeError, ValueError, msgspec.ValidationError):
        raise TypeError("extras must be a mapping of text to text, or pairs of text") from None
    return msgspec.structs.replace(turn, extras=extras)


def _raise_if(refusal: str | None) -> None:
    if refusal:
        raise OperationRefused(refusal)


def _nothing(_: object) -> None:
    return None
