"""The child supervisor: admission, the queue, and stop signals.

A child holds a slot from its admission until it has drained or is wedged. If its scope has a bus, the
admission waits until the bus has opened an operation for it.

In a pool that queues, a child is admitted at once and is seated in its turn. One that delegates lends its
slot to its own children, and gets it back from the last of them. So every branch of a tree always has a
slot, and nobody waits to get one back.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from retinue.actors import wording
from retinue.actors.logic import Logic
from retinue.protocol import messages as m
from retinue.protocol.briefs import Tally, count_brief, digest_of
from retinue.protocol.outcomes import Operation

Queue = OrderedDict[int, "Slot"]  # a plain dict gets slow at finding its first key


@dataclass(slots=True, eq=False)
class PoolState:
    """One pool's state. `live` counts the slots in use, and `tally` the children given each brief."""

    rules: m.PoolRules
    last_number: int = 0
    live: int = 0
    queue: Queue = field(default_factory=OrderedDict)
    tally: Tally = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Scope:
    """This is one run's use of a pool. Its children wait in its `parent`'s queue, and in the pool's."""

    id: int
    pool: PoolState
    bus: int
    tally: Tally
    parent: "Slot | None"
    queues: tuple[Queue, ...]
    slots: dict[int, "Slot"] = field(default_factory=dict)
    closing: bool = False
    failed: bool = False


@dataclass(slots=True, eq=False)
class Slot:
    """A slot counts towards `max_live` once it is `seated`, unless it has `borrowers`: seated children."""

    child: int
    scope: Scope
    agent_id: str
    brief: str | None
    queued: bool = False
    seated: bool = False
    stopped: bool = False
    borrowers: int = 0
    queue: Queue = field(default_factory=OrderedDict)  # of its own children

    @property
    def is_counted(self) -> bool:
        return self.seated and not self.borrowers


class ChildSupervisor(Logic):
    address = "supervisor"
    purge_goes_to = ("host",)

    def __init__(self) -> None:
        super().__init__()
        self.pools: dict[int, PoolState] = {}
        self.scopes: dict[int, Scope] = {}
        self.slots: dict[int, Slot] = {}

    def is_empty(self) -> bool:
        return not (self.pools or self.scopes or self.slots)

    # Scopes

    def on_open_scope(self, message: m.OpenScope) -> None:
        pool = self.pools.setdefault(message.pool.id, PoolState(message.pool))
        pool.last_number = max(pool.last_number, message.last_number)
        tally = pool.tally if message.pool.tally_for_life else {}
        for brief, count in message.tally:
            tally[brief] = max(count, tally.get(brief, 0))
        parent = self.slots.get(message.parent) if message.pool.queues else None
        queues = (parent.queue, pool.queue) if parent else (pool.queue,)
        self.scopes[message.scope] = Scope(message.scope, pool, message.bus, tally, parent, queues)

    def on_close_scope(self, message: m.CloseScope) -> None:
        if scope := self.scopes.get(message.scope):
            scope.closing = True
            self.stop_scope(scope)
            self.close_if_idle(scope)

    def on_close_pool(self, message: m.ClosePool) -> None:
        self.pools.pop(message.scope, None)

    def on_ping(self, message: m.Ping) -> None:
        self.tell("composer", m.Flag(message.scope, message.ticket, True))

    def on_purge(self, message: m.Purge) -> None:
        """Ends a failed scope. It counts afresh, since the failed handler may have left things half done."""
        working = set(message.working)
        own = [slot for slot in self.slots.values() if slot.scope.id == message.scope]
        scope = self.scopes.get(message.scope) or (own[0].scope if own else None)
        if scope is None:
            self.report_closed(message.scope, message.bus, failed=True)
            return
        for slot in own:
            slot.stopped = True
            if slot.child not in working:
                slot.seated = False
                del self.slots[slot.child]
        scope.slots = {slot.child: slot for slot in own if slot.child in working}
        scope.closing = scope.failed = True
        self.recount(scope.pool)
        self.close_if_idle(scope)

    def recount(self, pool: PoolState) -> None:
        slots = [slot for slot in self.slots.values() if slot.scope.pool is pool]
        pool.live = 0
        pool.queue.clear()
        for slot in slots:  # parents come before their children
            was_seated, slot.seated, slot.borrowers = slot.seated, False, 0
            slot.queue.clear()
            if was_seated:
                self.seat(slot, True)
            elif slot.queued:
                self.enqueue(slot)
        for queue in (*(slot.queue for slot in slots), pool.queue):
            self.serve(queue)

    def close_if_idle(self, scope: Scope) -> None:
        if scope.closing and not scope.slots:
            self.scopes.pop(scope.id, None)
            self.report_closed(scope.id, scope.bus, scope.failed)

    def report_closed(self, scope: int, bus: int, failed: bool) -> None:
        closed = m.ScopeClosed(scope, bus)
        if bus and failed:  # behind any operation that is still opening, which the host will then close
            self.tell("bus", m.Relay(bus, "composer", closed))
        else:
            self.tell("composer", closed)

    # Admission

    def on_delegate(self, message: m.Delegate) -> None:
        if (scope := self.scopes.get(message.scope)) is None:
            return
        pool = scope.pool
        brief = None if message.agent_id or message.by_code else digest_of(message.agent_type, message.prompt)
        if refusal := _refusal(scope, message, brief):
            self.tell("composer", m.NotAdmitted(scope.id, message.child, refusal))
            return
        if (agent_id := message.agent_id) is None:
            pool.last_number += 1
            agent_id = f"{message.agent_type}-{pool.last_number}"
        if brief:
            count_brief(scope.tally, brief)
        slot = Slot(message.child, scope, agent_id, brief)
        self.slots[slot.child] = scope.slots[slot.child] = slot
        if not pool.rules.queues:
            self.seat(slot, True)
        if scope.bus:  # a foreground child gets an operation too: a question may release its call early
            operation = Operation(f"{agent_id}#{slot.child}", "subagent", message.label or agent_id)
            self.tell(
                "bus", m.OpenOperation(scope.bus, operation, message.bus_limit, scope.id, ticket=slot.child)
            )
        else:
            self.admit(slot, None)

    def on_operation_opened(self, message: m.OperationOpened) -> None:
        if (slot := self.slots.get(message.child)) is None:  # its scope has failed
            return
        if message.refusal is None:
            self.admit(slot, message.operation)
        else:
            if slot.brief in slot.scope.tally:
                slot.scope.tally[slot.brief] -= 1
            self.tell(
                "composer", m.NotAdmitted(message.scope, slot.child, wording.not_opened(message.refusal))
            )
            self.free(slot)

    def admit(self, slot: Slot, operation: str | None) -> None:
        if not slot.seated:
            if _has_room_for(slot):
                self.seat(slot, True)
            else:
                self.enqueue(slot)
        self.tell("composer", m.Admitted(slot.scope.id, slot.child, slot.agent_id, operation, slot.queued))

    # Slots and the queue

    def seat(self, slot: Slot, seated: bool) -> None:
        pool, parent = slot.scope.pool, slot.scope.parent
        slot.seated, change = seated, 1 if seated else -1
        if not slot.borrowers:
            pool.live += change
        if parent:
            was_counted = parent.is_counted
            parent.borrowers += change
            pool.live += parent.is_counted - was_counted

    def enqueue(self, slot: Slot) -> None:
        slot.queued = True
        for queue in () if slot.stopped else slot.scope.queues:
            queue[slot.child] = slot

    def unqueue(self, slot: Slot) -> None:
        slot.queued = False
        for queue in slot.scope.queues:
            queue.pop(slot.child, None)

    def serve(self, queue: Queue) -> None:
        while queue and _has_room_for(slot := next(iter(queue.values()))):
            self.tell("composer", m.Dequeued(slot.scope.id, slot.child))
            self.unqueue(slot)
            self.seat(slot, True)

    def on_slot_given_up(self, message: m.Drained | m.Wedged) -> None:
        if slot := self.slots.get(message.child):
            self.free(slot)

    def free(self, slot: Slot) -> None:
        scope = slot.scope
        del self.slots[slot.child], scope.slots[slot.child]
        if slot.seated:
            self.seat(slot, False)
        else:
            self.unqueue(slot)
        for queue in scope.queues:
            self.serve(queue)
        self.close_if_idle(scope)

    # Stopping

    def on_stop(self, message: m.Stop) -> None:
        if scope := self.scopes.get(message.scope):
            self.stop_scope(scope)

    def stop_scope(self, scope: Scope) -> None:
        for slot in scope.slots.values():
            if not slot.stopped:
                self.on_stop_child(m.StopChild(scope.id, slot.child))

    def on_stop_child(self, message: m.StopChild) -> None:
        """Signals a child to stop, even a wedged one, which has no slot."""
        if slot := self.slots.get(message.child):
            slot.stopped = True
            self.unqueue(slot)
        self.tell("composer", m.StopSignal(message.scope, message.child))


def _refusal(scope: Scope, call: m.Delegate, brief: str | None) -> str | None:
    rules = scope.pool.rules
    if brief and scope.tally.get(brief, 0) >= rules.max_identical:
        return wording.too_many_identical(call.agent_type, rules.max_identical)
    if scope.pool.live >= rules.max_live and not (rules.queues or call.resumed):
        return wording.too_many_live(scope.pool.live, rules.max_live, bool(scope.slots))
    return None


def _has_room_for(slot: Slot) -> bool:
    pool, parent = slot.scope.pool, slot.scope.parent
    return pool.live < pool.rules.max_live or (parent is not None and parent.is_counted)
