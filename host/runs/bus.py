"""`CompletionBus`: the host's handle on one conversation's bus."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec

from retinue.protocol import Deliverable, Operation, Origin
from retinue.protocol import messages as m
from retinue.protocol import records as r
from retinue.protocol.limits import check_at_least
from retinue.system.core import SystemCore
from retinue.system.future import Future, Promise, call_on, failure_of, resolved
from retinue.system.handle import Handle, core_of
from retinue.system.system import System
from retinue.system.world import current_world
from retinue.transcript.transcript import Transcript
from retinue.transcript.writer import Writer

T = TypeVar("T")


class OperationRefused(Exception):
    """The id is already open, or the bus is full or no longer read."""


class BusCore:
    """The state behind a `CompletionBus`.

    `listeners` see each turn that is drained. Until the bus is `used`, it is known to be quiet.

    What the application opens and queues is recorded in the transcript of its loop, and a bus that is given
    a transcript is seeded from it. An operation that an earlier process or run left open is *inherited*.
    """

    def __init__(self, system: SystemCore, limit: int, *, is_reusable: bool = False) -> None:
        self.system, self.limit, self.id = system, limit, system.port.new_id()
        self._is_reusable = is_reusable  # by a later loop, as only the application's own is
        self.used = False
        self._transcript: Transcript | None = None
        self._on_record: set[str] = set()  # the recorded operations that it has open
        self._inherited: set[str] = set()
        self.closings = 0  # how often the end of a run has closed them all
        self.listeners: list[Callable[[Deliverable], None]] = []
        self.handle: weakref.ref[Any] | None = None

    def use(self) -> None:
        if not self.used:
            self.used = True
            self.system.when_dropped(self, self.system.port.send, "bus", m.Clear(self.id))

    def keep_in(self, transcript: Transcript) -> None:
        """Records in this transcript from now on, and takes on what that has open or queued."""
        if transcript is self._transcript:
            return
        self._transcript, history = transcript if transcript.writer else None, transcript.history
        self.take_on_operations()
        if history.queued:
            self.use()
            call_on(self.system.port.loop, self.send, m.Restore(self.id, tuple(history.queued.values())))

    @property
    def _open_writer(self) -> Writer | None:
        writer = self._transcript.writer if self._transcript else None
        return writer if writer and not writer.closed else None

    @property
    def is_abandoned(self) -> bool:
        """Whether its host has let the conversation go, so that no run will read this bus again."""
        return not (self._is_reusable or self._transcript is None or self._open_writer)

    def is_inherited(self, id: str) -> bool:
        return id in self._inherited

    def adopt(self, id: str) -> bool:
        """Takes an inherited operation for the application's own, which has opened it again."""
        was_inherited = id in self._inherited and id in self._on_record
        self._inherited.discard(id)
        return was_inherited

    def send(self, message: m.ActorMessage) -> None:
        self.system.port.send("bus", message)

    def request(self, query: m.Query, if_closed: Any, *convert: Callable[[Any], Any]) -> Future[Any]:
        self.use()
        return self.system.port.request("bus", query, if_closed, *convert)

    def drain(self) -> Future[tuple[Deliverable, ...]]:
        return self.request(m.TakeTurns(self.id), (), self._tell_listeners)

    def survey(self, most: int | None, *convert: Callable[[m.BusState], Any]) -> Future[Any]:
        return self.request(m.Survey(self.id, most), m.BusState(), *convert)

    def wait(self) -> Future[bool]:
        return self.request(m.AwaitNews(self.id), True)

    def leave(self, *, is_suspended: bool) -> None:
        """Closes the application's operations, or keeps them for the run that goes on. Children's stay."""
        if is_suspended:
            self._inherited = set(self._on_record)
            return
        self._on_record.clear()
        self.closings += 1
        if self.used:
            self.send(m.CloseAll(self.id, children=False))

    def catch_up(self) -> None:
        """Opens and closes the application's operations to match the records."""
        history = self._transcript.history if self._transcript else None
        if history is None or not (history.operations or self._on_record):
            return
        turns = {each.origin.operation: each for each in reversed(history.queued.values()) if each.origin}
        for id in self._on_record - history.operations.keys():
            self.request(m.Settle(self.id, id, turns.get(id)), False)
        for id, opened in history.operations.items():
            if id not in self._on_record:
                self._inherited.add(id)
                self.request(m.OpenOperation(self.id, opened.operation, limit=0), None)
        self._on_record = set(history.operations)
        self._inherited &= self._on_record

    def take_on_operations(self) -> None:
        """Opens the operations that are on record, and closes none."""
        if self._on_record:
            self._on_record &= self._transcript.history.operations.keys() if self._transcript else set()
        self.catch_up()

    def recorded(self, asking: Future[T], records: Callable[[T], Iterable[r.Payload]]) -> Future[T]:
        """Gives the answer of `asking`, once its `records` are stored."""
        if (transcript := self._transcript) is None or (writer := self._open_writer) is None:
            return asking
        promise: Promise[T] = Promise(loop := self.system.port.loop)

        def record() -> None:
            if refusal := failure_of(asking):
                return promise.fail(refusal)
            for each in records(answer := asking.get()):
                transcript.record(each)
                if isinstance(each, r.OperationOpened):
                    self._on_record.add(each.operation.id)
                    self._inherited.discard(each.operation.id)
                elif isinstance(each, r.OperationClosed):
                    self._on_record.discard(each.id or "")
            if transcript.loaded and not self.system.port.closed and (saving := writer.saved()):
                return saving.add_done_callback(lambda _: promise.fulfil(lambda: saving.get() or answer))
            return promise.resolve(answer)

        asking.add_done_callback(lambda _: record() if loop.is_closed() else call_on(loop, record))
        return promise

    def keyed(self, turn: Deliverable | None, operation: str | None) -> Deliverable | None:
        """Gives the turn a key, by which a record tells whether the model has read it."""
        if turn is None or self._open_writer is None:
            return turn
        key = current_world().new_id("turn")
        origin = Origin(kind=turn.kind, operation=operation, extras=turn.extras, key=key)
        return msgspec.structs.replace(turn, origin=origin)

    def _tell_listeners(self, turns: tuple[Deliverable, ...]) -> tuple[Deliverable, ...]:
        for turn in turns:
            for listener in self.listeners:
                listener(turn)
        return turns


class CompletionBus(Handle[BusCore]):
    """Holds promised work and the turns that it produces, for a conversation's successive runs.

    Every method may be called from any thread.
    """

    def __init__(self, system: System, *, max_outstanding: int = 16) -> None:
        check_at_least(max_outstanding, "max_outstanding", 1)
        self._core = BusCore(core_of(system), max_outstanding, is_reusable=True)
        self._core.handle = weakref.ref(self)

    def open(self, id: str, kind: str, label: str = "") -> Future[None]:
        """Promise work. The future raises `OperationRefused` for a duplicate id, a full bus or no reader.

        An operation that is open from before a restart may be opened again once.
        """
        _require_text(id=id, kind=kind, label=label)
        if self._core.is_abandoned:
            refused: Promise[None] = Promise(None)
            refused.fail(OperationRefused("the host has let this conversation go: use Chat.send"))
            return refused
        if self._core.adopt(id):
            return resolved(None)
        operation, closings = Operation(id, kind, label), self._core.closings
        opening = self._core.request(
            m.OpenOperation(self._core.id, operation, self._core.limit), "the system is closed", _raise_if
        )
        world = current_world()
        opened = r.OperationOpened(operation=operation, key=world.new_id("operation"), at=world.now())
        return self._core.recorded(opening, lambda _: [opened] if self._core.closings == closings else [])

    def settle(
        self, id: str, deliverable: Deliverable | None = None, *, collected: bool = False
    ) -> Future[bool]:
        """Close an operation and queue its turn. Gives False if it was not open.

        With `collected` the answer has gone another way: nothing is queued, and what was is withdrawn.
        """
        _require_text(id=id)
        turn = None if deliverable is None else self._core.keyed(_checked(deliverable), id)
        if self._core.is_abandoned:
            return resolved(False)
        closed = r.OperationClosed(id=id, turn=None if collected else turn, collected=collected)
        settling = self._core.request(m.Settle(self._core.id, id, turn, collected), False)
        return self._core.recorded(settling, lambda was_open: [closed] if was_open or collected else [])

    def push(self, deliverable: Deliverable) -> Future[bool]:
        """Queue news that no run waits for. Gives False if it has no kind, no text or no reader."""
        turn = self._core.keyed(_checked(deliverable), None) or deliverable
        if self._core.is_abandoned:
            return resolved(False)
        pushing = self._core.request(m.Push(self._core.id, turn), False)
        return self._core.recorded(pushing, lambda queued: [r.OperationClosed(turn=turn)] if queued else [])

    def drain(self) -> Future[tuple[Deliverable, ...]]:
        """Empty the queue, in order of arrival."""
        return self._core.recorded(
            self._core.drain(),
            lambda turns: [
                r.TurnTaken(key=each.origin.key) for each in turns if each.origin and each.origin.key
            ],
        )

    def queued(self) -> Future[int]:
        """Count the turns that there are to drain."""
        return self._core.survey(0, lambda state: state.queued)

    def quiet(self) -> Future[bool]:
        """Tell whether nothing is open and nothing is queued."""
        return self._core.survey(0, lambda state: state.quiet)

    def wait(self) -> Future[bool]:
        """Resolves as True once the bus is quiet, or as False once there is something to drain."""
        return self._core.wait()

    def operations(self) -> Future[tuple[Operation, ...]]:
        """List the operations that are open."""
        return self._core.survey(None, lambda state: state.operations)

    def close_all(self) -> Future[tuple[Operation, ...]]:
        """Stop waiting for what is open, and keep the queue. Gives what it closed."""
        closing = self._core.request(m.CloseAll(self._core.id), m.BusState(), lambda state: state.operations)
        return self._core.recorded(closing, lambda closed: [r.OperationClosed(id=each.id) for each in closed])

    def clear(self) -> Future[None]:
        """Forget both what is open and what is queued."""
        clearing = self._core.request(m.Clear(self._core.id), None, lambda _: None)
        return self._core.recorded(clearing, lambda _: [r.BusCleared()])


def _require_text(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, str):
            raise TypeError(f"{name} must be text, not {type(value).__name__}")


def _checked(turn: Deliverable) -> Deliverable:
    """Checks a turn on the caller's side, where a mistake stops no children. `extras` may be a mapping."""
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
