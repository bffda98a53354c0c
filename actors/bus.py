"""The completion bus: promised work, and the turns that wait to be shown. A quiet bus has no state."""

from dataclasses import dataclass, field
from typing import Literal

from retinue.actors import wording
from retinue.actors.logic import Logic
from retinue.protocol import messages as m
from retinue.protocol.outcomes import Deliverable, Operation

# What a queued turn is: an operation's answer, news about an open operation, or loose news.
Key = tuple[Literal["answer", "about", "news"], str | int]


@dataclass(slots=True, eq=False)
class Bus:
    open: dict[str, m.OpenOperation] = field(default_factory=dict)
    outstanding: int = 0
    queue: dict[Key, Deliverable] = field(default_factory=dict)
    held: dict[str, tuple[int, Deliverable]] = field(default_factory=dict)  # operation: owner, turn
    waiters: list[int] = field(default_factory=list)
    last_key: int = 0

    @property
    def quiet(self) -> bool:
        return not (self.open or self.queue or self.held)

    def new_key(self) -> Key:
        self.last_key += 1
        return ("news", self.last_key)

    def close(self, operation: str) -> m.OpenOperation | None:
        opened = self.open.pop(operation, None)
        if opened:
            self.outstanding -= bool(opened.limit)
            self.queue.pop(("about", operation), None)
        return opened

    def queue_answer(self, operation: str, deliverable: Deliverable) -> None:
        # An id may be used again while its earlier answer is still queued.
        key: Key = ("answer", operation)
        if key in self.queue:
            self.queue = {self.new_key() if old == key else old: turn for old, turn in self.queue.items()}
        self.queue[key] = deliverable

    def withdraw_answer(self, operation: str) -> None:
        self.queue.pop(("answer", operation), None)
        self.held.pop(operation, None)

    def unhold(self, operation: str) -> None:
        if held := self.held.pop(operation, None):
            self.queue_answer(operation, held[1])


class CompletionBus(Logic):
    address = "bus"
    purge_goes_to = "host"

    def __init__(self) -> None:
        super().__init__()
        self.buses: dict[int, Bus] = {}

    def is_empty(self) -> bool:
        return not self.buses

    def find(self, bus: int) -> Bus:
        return self.buses.get(bus) or Bus()

    def changed(self, scope: int, bus: Bus, ticket: int = 0, outcome: bool = True) -> None:
        if ticket:
            self.tell("host", m.Flag(scope, ticket, outcome))
        if bus.queue or bus.quiet:
            for waiter in bus.waiters:
                self.tell("host", m.Flag(scope, waiter, bus.quiet))
            bus.waiters.clear()
        if bus.quiet:
            self.buses.pop(scope, None)
        else:
            self.buses[scope] = bus

    # Operations

    def on_open(self, message: m.OpenOperation) -> None:
        bus = self.find(message.scope)
        refusal = None
        if message.operation.id in bus.open:
            refusal = wording.duplicate_operation(message.operation.id)
        elif message.limit and bus.outstanding >= message.limit:
            refusal = wording.bus_full(bus.outstanding, message.limit)
        else:
            bus.open[message.operation.id] = message
            bus.outstanding += bool(message.limit)
            self.changed(message.scope, bus)
        if message.owner:
            opened = m.OperationOpened(
                message.owner, message.ticket, message.scope, message.operation.id, refusal
            )
            self.tell("supervisor", opened)
        else:
            self.tell("host", m.Refusal(message.scope, message.ticket, refusal))

    def on_settle(self, message: m.Settle) -> None:
        bus = self.find(message.scope)
        opened = bus.close(message.operation)
        if message.collected:
            bus.withdraw_answer(message.operation)
        elif opened and message.deliverable and _is_worth_a_turn(message.deliverable):
            if message.held:
                bus.held[message.operation] = (opened.owner, message.deliverable)
            else:
                bus.queue_answer(message.operation, message.deliverable)
        self.changed(message.scope, bus, message.ticket, opened is not None)

    def on_unhold(self, message: m.Unhold) -> None:
        bus = self.find(message.scope)
        bus.unhold(message.operation)
        self.changed(message.scope, bus)

    def on_close_all(self, message: m.CloseAll) -> None:
        bus = self.find(message.scope)
        for operation in bus.open.keys() - set(message.spare):
            bus.close(operation)
        for operation in list(bus.held):
            bus.unhold(operation)
        self.changed(message.scope, bus, message.ticket)

    def on_clear(self, message: m.Clear) -> None:
        self.changed(message.scope, Bus(waiters=self.find(message.scope).waiters), message.ticket)

    def on_purge(self, message: m.Purge) -> None:
        bus = self.find(message.bus)
        for operation, turn in message.turns:
            if bus.close(operation):
                bus.queue_answer(operation, turn)
        for operation in [name for name, opened in bus.open.items() if opened.owner == message.scope]:
            bus.close(operation)
        for operation in [name for name, (owner, _) in bus.held.items() if owner == message.scope]:
            bus.unhold(operation)
        self.changed(message.bus, bus)

    # The queue

    def on_push(self, message: m.Push) -> None:
        bus = self.find(message.scope)
        queued = _is_worth_a_turn(message.deliverable) and (
            message.about is None or message.about in bus.open
        )
        if queued:
            bus.queue[("about", message.about) if message.about else bus.new_key()] = message.deliverable
        self.changed(message.scope, bus, message.ticket, queued)

    def on_withdraw(self, message: m.Withdraw) -> None:
        self.find(message.scope).queue.pop(("about", message.about), None)

    def on_relay(self, message: m.Relay) -> None:
        self.tell(message.to, message.message)

    def on_drain(self, message: m.Drain) -> None:
        bus = self.find(message.scope)
        self.tell("host", m.Deliverables(message.scope, message.ticket, tuple(bus.queue.values())))
        bus.queue.clear()
        self.changed(message.scope, bus)

    def on_restore(self, message: m.Restore) -> None:
        bus = self.find(message.scope)
        # A question ends with the run that was to see it.
        kept = [turn for turn in message.deliverables if turn.kind not in ("question", "reminder")]
        bus.queue = {bus.new_key(): turn for turn in kept} | bus.queue
        self.changed(message.scope, bus)

    # Queries

    def on_is_quiet(self, message: m.IsQuiet) -> None:
        bus = self.find(message.scope)
        if message.wait and not (bus.queue or bus.quiet):
            bus.waiters.append(message.ticket)
        else:
            self.tell("host", m.Flag(message.scope, message.ticket, bus.quiet))

    def on_list_operations(self, message: m.ListOperations) -> None:
        operations: tuple[Operation, ...] = tuple(
            each.operation for each in self.find(message.scope).open.values()
        )
        self.tell("host", m.Operations(message.scope, message.ticket, operations))


def _is_worth_a_turn(deliverable: Deliverable) -> bool:
    return bool(
        deliverable.kind
        and (deliverable.head.strip() or deliverable.body.strip() or deliverable.tail.strip())
    )
