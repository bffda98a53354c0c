"""The completion bus: promised work, and the turns that wait to be shown. A quiet bus has no state."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

from msgspec.structs import replace

from retinue.actors import wording
from retinue.actors.logic import Logic
from retinue.protocol import messages as m
from retinue.protocol.chat import Origin
from retinue.protocol.outcomes import Deliverable, is_worth_a_turn

# What a queued turn is: an operation's answer, news about an open operation, or loose news.
Key = tuple[Literal["answer", "about", "news"], str | int]


@dataclass(slots=True, eq=False)
class Bus:
    """The state of one bus. `open` is the work that was promised, and `queue` the turns to show."""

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
        if deliverable.origin is None:
            origin = Origin(kind=deliverable.kind, operation=operation, extras=deliverable.extras)
            deliverable = replace(deliverable, origin=origin)
        self.queue[key] = deliverable

    def withdraw_answer(self, operation: str) -> None:
        self.queue.pop(("answer", operation), None)
        self.held.pop(operation, None)

    def unhold(self, operation: str) -> None:
        if held := self.held.pop(operation, None):
            self.queue_answer(operation, held[1])


class CompletionBus(Logic):
    address = "bus"

    def __init__(self) -> None:
        super().__init__()
        self.buses: dict[int, Bus] = {}

    def is_empty(self) -> bool:
        return not self.buses

    def may_retry(self, message: m.ActorMessage) -> bool:
        # The operation's scope may have closed by the time that the host hears of the fault.
        return super().may_retry(message) or isinstance(message, m.Settle)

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
            self.tell(
                "supervisor", m.OperationOpened(message.owner, message.ticket, message.operation.id, refusal)
            )
        else:
            self.tell("host", m.Objection(message.scope, message.ticket, refusal))

    def on_settle(self, message: m.Settle) -> None:
        bus = self.find(message.scope)
        opened = bus.close(message.operation)
        if message.collected:
            bus.withdraw_answer(message.operation)
        elif opened and message.deliverable and is_worth_a_turn(message.deliverable):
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
        closed = tuple(each.operation for each in bus.open.values() if message.children or not each.owner)
        for operation in closed:
            bus.close(operation.id)
        if message.children:
            for held in list(bus.held):
                bus.unhold(held)
        if message.ticket:
            self.tell("host", m.Surveyed(message.scope, message.ticket, m.BusState(closed)))
        self.changed(message.scope, bus)

    def on_clear(self, message: m.Clear) -> None:
        self.changed(message.scope, Bus(waiters=self.find(message.scope).waiters), message.ticket)

    def on_disown(self, message: m.Disown) -> None:
        bus = self.find(message.scope)
        for operation, turn in message.turns:
            if bus.close(operation):
                bus.queue_answer(operation, turn)
        for operation in [name for name, opened in bus.open.items() if 0 < opened.owner == message.owner]:
            bus.close(operation)
        for operation in [name for name, (owner, _) in bus.held.items() if message.owner in (0, owner)]:
            bus.unhold(operation)
        self.changed(message.scope, bus)

    # The queue

    def on_push(self, message: m.Push) -> None:
        bus = self.find(message.scope)
        queued = is_worth_a_turn(message.deliverable) and (message.about is None or message.about in bus.open)
        if queued and message.answers:
            bus.queue_answer(message.answers, message.deliverable)
        elif queued:
            bus.queue[("about", message.about) if message.about else bus.new_key()] = message.deliverable
        self.changed(message.scope, bus, message.ticket, queued)

    def on_withdraw(self, message: m.Withdraw) -> None:
        self.find(message.scope).queue.pop(("about", message.about), None)

    def on_relay(self, message: m.Relay) -> None:
        self.tell(message.to, message.message)

    def on_take_turns(self, message: m.TakeTurns) -> None:
        bus = self.find(message.scope)
        self.tell("host", m.Turns(message.scope, message.ticket, tuple(bus.queue.values())))
        bus.queue.clear()
        self.changed(message.scope, bus)

    def on_restore(self, message: m.Restore) -> None:
        bus = self.find(message.scope)
        later, bus.queue = bus.queue, {}
        keys = {turn.origin.key for turn in later.values() if turn.origin and turn.origin.key}
        for turn in message.deliverables:
            origin = turn.origin or Origin(kind=turn.kind)
            # A question ends with the run that was to see it.
            if turn.kind in ("question", "reminder") or origin.key in keys:
                continue
            if origin.operation and ("answer", origin.operation) not in later:
                bus.queue_answer(origin.operation, turn)
            else:
                bus.queue[bus.new_key()] = turn
        bus.queue |= later
        self.changed(message.scope, bus)

    # Queries

    def on_await_news(self, message: m.AwaitNews) -> None:
        bus = self.find(message.scope)
        bus.waiters.append(message.ticket)
        self.changed(message.scope, bus)

    def on_survey(self, message: m.Survey) -> None:
        bus = self.find(message.scope)
        operations = tuple(each.operation for each in islice(bus.open.values(), message.most))
        state = m.BusState(operations, len(bus.queue), bus.quiet)
        self.tell("host", m.Surveyed(message.scope, message.ticket, state))
