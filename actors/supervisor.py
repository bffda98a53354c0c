"""The child supervisor: admission, stop signals, and when to give up on a child.

A child's slot goes through these states:

    opening    admitted, and waiting for the bus to open its operation
    queued     it waits for its turn under `max_live`         Dequeued     > starting
    starting   the host is calling `spawn`                    Started      > running
    running    it has a run                                   Ended        > draining
    draining   it has a result, and something is still busy   drain grace  > wedged
    wedged     listed and cancellable, but holding no slot

`Drained` ends any state. A stop starts the cancel grace of a child with no result; when that runs
out the host is told to give up, and its `Ended` takes the child straight to wedged.

In a pool that queues, a child that delegates lends its slot to its own children, and gets it back from the
last of them. So every branch of a tree always has a slot, and nobody waits to get one back.
"""

import hashlib
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Literal

from retinue.actors import wording
from retinue.actors.logic import Logic
from retinue.protocol import messages as m
from retinue.protocol.outcomes import LiveAgent, Operation

BRIEFS_TALLIED = 10_000


@dataclass(slots=True, eq=False)
class PoolState:
    rules: m.PoolRules
    last_number: int = 0
    live: int = 0
    slots: dict[int, "Slot"] = field(default_factory=dict)
    queue: "Queue" = field(default_factory=OrderedDict)
    tally: dict[bytes, int] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Scope:
    id: int
    pool: PoolState
    bus: int
    bus_limit: int
    tally: dict[bytes, int]
    parent: "Slot | None"
    unwedged: dict[int, "Slot"] = field(default_factory=dict)
    stopped: bool = False
    closing: bool = False


@dataclass(slots=True, eq=False)
class Slot:
    """It is `seated` from its turn until it drains or is wedged. `borrowers` counts its seated children."""

    child: int
    scope: Scope
    agent_id: str
    agent_type: str
    label: str | None
    background: bool
    brief: bytes | None
    state: Literal["opening", "queued", "starting", "running", "draining", "wedged"] = "starting"
    operation: str | None = None
    session_path: str = ""
    stopped: bool = False
    has_asked: bool = False
    seated: bool = False
    borrowers: int = 0
    queue: "Queue" = field(default_factory=OrderedDict)  # its own children

    @property
    def is_counted(self) -> bool:
        return self.seated and not self.borrowers

    @property
    def queues(self) -> list["Queue"]:
        scope = self.scope
        return [scope.pool.queue, scope.parent.queue] if scope.parent else [scope.pool.queue]

    @property
    def has_result(self) -> bool:
        return self.state in ("draining", "wedged")


Queue = OrderedDict[int, Slot]  # a plain dict gets slow at finding its first key


class ChildSupervisor(Logic):
    address = "supervisor"
    purge_goes_to = ("broker", "host")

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
        parent = self.slots.get(message.parent) if message.pool.queues else None
        self.scopes[message.scope] = Scope(message.scope, pool, message.bus, message.bus_limit, tally, parent)

    def on_close_scope(self, message: m.CloseScope) -> None:
        if scope := self.scopes.get(message.scope):
            scope.closing = True
            self.stop_scope(scope)
            self.close_if_idle(scope)

    def on_close_pool(self, message: m.ClosePool) -> None:
        self.pools.pop(message.scope, None)

    def on_purge(self, message: m.Purge) -> None:
        """Trusts nothing that the failed handler may have left half done, so it counts afresh."""
        working = set(message.working)
        own = [slot for slot in self.slots.values() if slot.scope.id == message.scope]
        scope = self.scopes.get(message.scope) or (own[0].scope if own else None)
        for slot in own:
            if slot.child not in working:
                del self.slots[slot.child]
            elif slot.state != "wedged":
                slot.stopped = True
                self.start_draining(slot)
        for child in message.working:
            self.tell("host", m.StopChild(message.scope, child))
            self.tell("host", m.GiveUp(message.scope, child, message.reason))
        if scope is None:
            self.tell("composer", m.ScopeClosed(message.scope, message.bus))
            return
        self.recount(scope.pool)
        scope.unwedged = {
            slot.child: slot for slot in own if slot.child in working and slot.state != "wedged"
        }
        scope.stopped = scope.closing = True
        self.close_if_idle(scope)

    def recount(self, pool: PoolState) -> None:
        pool.slots = {child: slot for child, slot in self.slots.items() if slot.scope.pool is pool}
        pool.live = 0
        pool.queue.clear()
        for slot in pool.slots.values():  # parents come before their children
            was_seated, slot.seated, slot.borrowers = slot.seated, False, 0
            slot.queue.clear()
            if was_seated and slot.state != "wedged":
                self.seat(slot, True)
            elif slot.state == "queued" and not slot.stopped:
                self.enqueue(slot)
        for slot in pool.slots.values():
            self.serve(slot.queue)
        self.serve(pool.queue)

    def close_if_idle(self, scope: Scope) -> None:
        if scope.closing and not scope.unwedged:
            scope.closing = False
            self.scopes.pop(scope.id, None)
            self.tell("composer", m.ScopeClosed(scope.id, scope.bus))

    # Admission

    def on_delegate(self, message: m.Delegate) -> None:
        scope = self.scopes.get(message.scope)
        if scope is None:
            return
        brief = None if message.agent_id or message.by_code else _digest(message.agent_type, message.prompt)
        if refusal := self.refusal(scope, message, brief):
            self.tell("composer", m.NotAdmitted(scope.id, message.child, refusal, not scope.stopped))
            return
        pool = scope.pool
        agent_id = message.agent_id
        if agent_id is None:
            pool.last_number += 1
            agent_id = f"{message.agent_type}-{pool.last_number}"
        if brief:
            scope.tally[brief] = scope.tally.get(brief, 0) + 1
            if len(scope.tally) > BRIEFS_TALLIED:
                del scope.tally[next(iter(scope.tally))]
        slot = Slot(
            message.child, scope, agent_id, message.agent_type, message.label, message.background, brief
        )
        self.slots[slot.child] = pool.slots[slot.child] = scope.unwedged[slot.child] = slot
        if not pool.rules.queues:
            self.seat(slot, True)
        if scope.bus:
            self.open_operation(slot, scope.bus_limit if slot.background and not message.resumed else 0)
        else:
            self.admit(slot)

    def refusal(self, scope: Scope, call: m.Delegate, brief: bytes | None) -> str | None:
        rules = scope.pool.rules
        if scope.stopped:
            return wording.RUN_STOPPING
        if brief and scope.tally.get(brief, 0) >= rules.max_identical:
            return wording.too_many_identical(call.agent_type, rules.max_identical)
        if scope.pool.live >= rules.max_live and not (rules.queues or call.resumed):
            return wording.too_many_live(scope.pool.live, rules.max_live, bool(scope.unwedged))
        return None

    def open_operation(self, slot: Slot, limit: int) -> None:
        # A foreground child gets one too, outside the limit: a question may release its call early.
        scope = slot.scope
        slot.state = "opening"
        slot.operation = f"{slot.agent_id}#{slot.child}"
        operation = Operation(slot.operation, "subagent", slot.label or slot.agent_id)
        self.tell("bus", m.OpenOperation(scope.bus, slot.child, operation, limit, scope.id))

    def on_operation_opened(self, message: m.OperationOpened) -> None:
        slot = self.slots.get(message.child)
        if slot is None:  # its scope has failed, and the purge may have reached the bus first
            self.tell("bus", m.Revoke(message.bus, message.operation))
            return
        if message.refusal is None:
            self.admit(slot)
            return
        if slot.brief in slot.scope.tally:
            slot.scope.tally[slot.brief] -= 1
        self.tell("composer", m.NotAdmitted(slot.scope.id, slot.child, wording.not_opened(message.refusal)))
        self.remove(slot)

    def admit(self, slot: Slot) -> None:
        if slot.seated or self.has_room_for(slot):
            slot.state = "starting"
            self.seat(slot, True)
        else:
            slot.state = "queued"
            if not slot.stopped:
                self.enqueue(slot)
        admitted = m.Admitted(
            slot.scope.id, slot.child, slot.agent_id, slot.operation, slot.stopped, not slot.seated
        )
        self.tell("composer", admitted)
        self.tell("host", admitted)

    # Slots and the queue

    def has_room_for(self, slot: Slot) -> bool:
        pool, parent = slot.scope.pool, slot.scope.parent
        return pool.live < pool.rules.max_live or (parent is not None and parent.is_counted)

    def seat(self, slot: Slot, seated: bool) -> None:
        if slot.seated == seated:
            return
        pool, parent = slot.scope.pool, slot.scope.parent
        slot.seated, change = seated, 1 if seated else -1
        if not slot.borrowers:
            pool.live += change
        if parent:
            was_counted = parent.is_counted
            parent.borrowers += change
            pool.live += parent.is_counted - was_counted

    def enqueue(self, slot: Slot) -> None:
        for queue in slot.queues:
            queue[slot.child] = slot

    def unqueue(self, slot: Slot) -> None:
        for queue in slot.queues:
            queue.pop(slot.child, None)

    def serve(self, queue: Queue) -> None:
        while queue and self.has_room_for(slot := next(iter(queue.values()))):
            self.tell("host", m.Dequeued(slot.scope.id, slot.child))
            self.unqueue(slot)
            slot.state = "starting"
            self.seat(slot, True)

    # A child's life

    def on_spawning(self, message: m.Spawning) -> None:
        self.tell("composer", message)

    def on_started(self, message: m.Started) -> None:
        if slot := self.slots.get(message.child):
            slot.session_path = message.session_path
            if slot.state == "starting":
                slot.state = "running"
                if slot.background:
                    self.tell("composer", message)

    def on_ended(self, message: m.Ended) -> None:
        slot = self.slots.get(message.child)
        if slot is None:  # its scope has failed
            return
        self.tell("composer", message)
        self.sweep(slot, wording.AGENT_ENDED)
        if message.drained:
            self.remove(slot)
        elif message.ending == "unstoppable":
            self.wedge(slot)
        else:
            self.start_draining(slot)

    def on_drained(self, message: m.Drained) -> None:
        if slot := self.slots.get(message.child):
            self.remove(slot)

    def on_grace_over(self, message: m.GraceOver) -> None:
        slot = self.slots.get(message.child)
        if slot is None:
            return
        if message.grace == "cancel" and not slot.has_result:
            self.tell("host", m.GiveUp(message.scope, slot.child))
        elif message.grace == "drain" and slot.state == "draining":
            self.wedge(slot)

    def start_draining(self, slot: Slot) -> None:
        slot.state = "draining"
        self.tell("host", m.StartGrace(slot.scope.id, slot.child, "drain", slot.scope.pool.rules.drain_grace))

    def wedge(self, slot: Slot) -> None:
        slot.state = "wedged"
        self.tell("host", m.Wedged(slot.scope.id, slot.child))
        self.free(slot)

    def remove(self, slot: Slot) -> None:
        del self.slots[slot.child], slot.scope.pool.slots[slot.child]
        self.free(slot)

    def free(self, slot: Slot) -> None:
        if slot.scope.unwedged.pop(slot.child, None):
            self.unqueue(slot)
            self.seat(slot, False)
            for queue in reversed(slot.queues):
                self.serve(queue)
            self.close_if_idle(slot.scope)

    # Stopping

    def on_stop(self, message: m.Stop) -> None:
        if scope := self.scopes.get(message.scope):
            self.stop_scope(scope)

    def on_stop_child(self, message: m.StopChild) -> None:
        if slot := self.slots.get(message.child):
            self.stop(slot)

    def on_stop_pool(self, message: m.StopPool) -> None:
        slots = self.slots_of(message.scope)
        for slot in slots:
            self.stop(slot)
        asked = {*message.known, *(slot.child for slot in slots)}
        self.tell("host", m.Count(message.scope, message.ticket, len(asked)))

    def stop_scope(self, scope: Scope) -> None:
        if not scope.stopped:
            scope.stopped = True
            for slot in scope.unwedged.values():
                self.stop(slot)

    def stop(self, slot: Slot) -> None:
        again, slot.stopped = slot.stopped, True
        if slot.state == "opening":
            return
        self.unqueue(slot)
        self.tell("host", m.StopChild(slot.scope.id, slot.child))
        if not again and not slot.has_result:
            self.sweep(slot, wording.AGENT_STOPPED)
            grace = slot.scope.pool.rules.cancel_grace
            self.tell("host", m.StartGrace(slot.scope.id, slot.child, "cancel", grace))

    # Questions pass through here, because only the supervisor knows who is alive.

    def on_ask(self, message: m.Ask) -> None:
        slot = self.slots.get(message.question.child)
        if slot is None or slot.has_result or slot.stopped:
            reason = wording.AGENT_STOPPED if slot and slot.stopped else wording.AGENT_ENDED
            self.tell("host", m.Resolved(message.scope, message.question.token, "cancel", reason=reason))
        else:
            slot.has_asked = True
            self.tell("broker", m.Ask(message.scope, message.question, slot.scope.bus, slot.operation))

    def sweep(self, slot: Slot, reason: str) -> None:
        if slot.has_asked:
            slot.has_asked = False
            self.tell("broker", m.Sweep(slot.scope.id, slot.child, reason))

    # Snapshots

    def on_list_agents(self, message: m.ListAgents) -> None:
        agents = tuple(
            LiveAgent(
                slot.agent_id,
                slot.agent_type,
                slot.label,
                slot.session_path,
                starting=slot.state in ("opening", "starting"),
                draining=slot.has_result,
                wedged=slot.state == "wedged",
                queued=slot.state == "queued",
            )
            for slot in self.slots_of(message.scope)
        )
        self.tell("host", m.Agents(message.scope, message.ticket, agents))

    def on_list_questions(self, message: m.ListQuestions) -> None:
        scopes = dict.fromkeys(slot.scope.id for slot in self.slots_of(message.scope) if slot.has_asked)
        self.tell("broker", m.ListQuestions(message.scope, message.ticket, tuple(scopes)))

    def slots_of(self, pool: int) -> list[Slot]:
        return list(self.pools[pool].slots.values()) if pool in self.pools else []


def _digest(agent_type: str, prompt: str) -> bytes:
    brief = f"{agent_type}\0{prompt.strip()}".encode(errors="surrogatepass")
    return hashlib.blake2b(brief, digest_size=16).digest()
