"""The host side of a run scope: it carries out what the actors decide for one run's children."""

import asyncio
from collections.abc import Sequence
from contextvars import Context
from itertools import islice
from typing import Any

from loguru import logger
from msgspec.structs import replace

from retinue.actors.wording import AGENT_ENDED
from retinue.delegation import wording
from retinue.delegation.batch import ParkHooks, PendingBatch
from retinue.delegation.child import Delegation
from retinue.delegation.pool import Pool
from retinue.delegation.questions import SHUT_DOWN, Questions
from retinue.delegation.quota import Quota, note_refusal
from retinue.protocol import Deliverable, Log, QuestionOutcome
from retinue.protocol import messages as m
from retinue.protocol.records import Numbered
from retinue.runs.core import RunCore
from retinue.runs.hooks import watching_children
from retinue.system.future import Future, Promise


class RunChildren:
    """Keeps its run from draining until the actors have closed the scope, and lasts while any child does."""

    def __init__(self, pool: Pool, run: RunCore | None) -> None:
        self.pool, self.run, self.port, self.rules = pool, run, pool.port, pool.rules
        self.id = self.port.new_id()
        self.bus = run.bus if run and self.rules.uses_bus else None
        self._bus_id = self.bus.id if self.bus else 0
        self.children: dict[int, Delegation] = {}
        self.questions = Questions(self.port, self.id, self._bus_id, run)
        self.is_open = True
        self._batches: dict[int, PendingBatch] = {}
        self._fault: str | None = None
        parent = run.link if run and isinstance(run.link, Delegation) else None
        above = parent.home if parent and parent.key in pool.children else None
        quota: Quota | None = above.quota if isinstance(above, RunChildren) else None
        self.quota: Quota = quota if quota and quota.has_defaults else Quota(run, self.rules)

        self.port.endpoints[self.id] = pool.scopes[run] = self
        pool.system.own(self)
        if run:
            run.join(pool.system)
            run.hold()
            run.scopes += (self,)
        if self.bus:
            self.bus.use()
            self.bus.listeners.append(self._note_drained)
        last_number = run.transcript.history.children.last_number if run else 0
        parent_key = parent.key if parent and above else 0
        self._send(m.OpenScope(self.id, self.rules, self._bus_id, last_number, parent_key, _tally_of(run)))

    @classmethod
    def of(cls, pool: Pool, run: RunCore | None) -> "RunChildren":
        scope = pool.scopes.get(run)
        return scope if isinstance(scope, RunChildren) else cls(pool, run)

    def _send(self, message: m.ActorMessage) -> None:
        self.port.send("composer", message)

    # Batches

    async def submit(
        self, calls: Sequence[Delegation | m.Control], hooks: ParkHooks
    ) -> tuple[m.Verdict, ...]:
        """Sends the composer a batch, and waits for its verdicts. Cancelling the wait abandons the batch."""
        key = self.port.new_id()
        batch = self._batches[key] = PendingBatch(self.run, calls, hooks)
        inbox = self.run.transcript.history.inbox.values() if self.run else ()
        entered = tuple([self._enter(call, batch.context) for call in calls])
        self._send(m.Batch(self.id, key, entered, hurried=any(each.urgent for each in inbox)))
        try:
            done = await batch.wait()
        except asyncio.CancelledError:
            self._send(m.Abandoned(self.id, key))
            for call in calls:
                if isinstance(call, Delegation):
                    call.cancel_scope.stop()
            batch.unpark_all()
            raise
        finally:
            del self._batches[key]
        self._take(calls, done)
        return done.verdicts

    def _enter(self, call: Delegation | m.Control, context: Context) -> m.Delegate | m.Control:
        if not isinstance(call, Delegation):
            child = self.child(call.agent_id)
            if isinstance(call, m.Halt) and child:
                child.note_halt()
            return replace(call, seen=self.questions.meant(child)) if isinstance(call, m.Answer) else call
        call.key = key = self.port.new_id()
        call.home, call.parent, call.context = self, self.run, context
        if self.run:
            call.cancel_scope.parent = self.run.cancel_scope
            if self.run.hooks:
                call.hooks += watching_children(self.run.hooks)
        self.children[key] = self.pool.children[key] = call
        resumed = call.earlier is not None
        return m.Delegate(
            self.id,
            call.call_id,
            key,
            call.agent_type,
            call.prompt,
            call.label,
            call.background,
            call.agent_id or None,
            resumed,
            call.order is not None,
            self.bus.limit if self.bus and call.background and not resumed else 0,
        )

    def _take(self, calls: Sequence[Delegation | m.Control], done: m.BatchDone) -> None:
        self._send(m.Taken(self.id, done.batch))
        for question, index in done.carried:
            self.questions.carried(question, calls[index].call_id, self.children.get(question.child))
        for token in done.listed:
            self.questions.listed(token)
        rounds = self.run.rounds if self.run else None
        for call, verdict in zip(calls, done.verdicts, strict=True):
            if rounds and not getattr(call, "order", None):
                rounds.note_answer(call.call_id, verdict.origin)
            if self.bus and verdict.origin and verdict.origin.operation:
                # Sent from here, so that it reaches the bus before the caller's next drain.
                self.bus.send(m.Settle(self._bus_id, verdict.origin.operation, collected=True))

    def _release_batches(self, text: str) -> None:
        """Answers the open batches with `text`, when the composer no longer will."""
        for key, batch in self._batches.items():
            verdicts = [getattr(call, "verdict", None) or m.Verdict(text, True) for call in batch.calls]
            batch.receive(m.BatchDone(self.id, key, tuple(verdicts)))

    # From the actors

    def receive(self, message: m.ActorMessage) -> None:
        match message:
            case m.Admitted() if child := self.children.get(message.child):
                self._admit(child, message)
            case m.NotAdmitted() if child := self.children.get(message.child):
                if self.run:
                    note_refusal(self.run, child, message.text)
                self._drop(child)
            case m.Dequeued() if (child := self.children.get(message.child)) and child.slot:
                child.slot.resolve(None)
            case m.StopSignal() if child := self.children.get(message.child):
                child.stop()
            case m.BatchDone() | m.Parked() | m.Unparked() if batch := self._batches.get(message.batch):
                batch.receive(message)
            case m.Resolved():
                self.questions.resolve(message)
            case m.Purge():
                self._clear_up(message.reason)
            case m.ScopeClosed():
                if self._fault:  # an operation may have opened since the purge, or this may have overtaken it
                    self._clear_up(self._fault)
                self._release_batches(wording.RUN_OVER)
                self.questions.cancel_all(AGENT_ENDED)
                self._closed()

    def _admit(self, child: Delegation, admitted: m.Admitted) -> None:
        child.agent_id, child.operation, child.admitted = admitted.agent_id, admitted.operation, True
        self.pool.by_id[child.agent_id] = child
        if admitted.queued:
            child.slot = Promise(self.port.loop)
        if child.earlier:
            self.questions.reopen(child)
        elif child.is_new_agent and self.run:
            self._tell_ancestors(self.run, child)
        child.start()

    def _tell_ancestors(self, parent: RunCore, child: Delegation) -> None:
        """After a restart they must not give its id out again, and their `max_agents` must still count it."""
        for run in islice(parent.lineage(), 1, None):
            if run in self.pool.scopes:
                run.record(Numbered(agent_id=child.agent_id, by=child.order.by if child.order else None))
            else:
                run.record(Numbered(agent_id="", by="code"))

    def _drop(self, child: Delegation) -> None:
        if self.run and child.is_new_agent:
            self.quota.count(self.run, child, -1)
        self.forget(child)

    # For its children

    def child(self, agent_id: str) -> Delegation | None:
        child = self.pool.by_id.get(agent_id)
        return child if child and child.home is self else None

    def has_entered(self, agent_id: str) -> bool:
        """Whether the child is here, though it may have yet to be admitted."""
        return any(child.agent_id == agent_id for child in self.children.values())

    def ask(self, child: Delegation, message: str, schema: Any) -> Future[QuestionOutcome]:
        return self.questions.ask(child, message, schema)

    def push(self, turn: Deliverable, answers: str | None = None) -> None:
        if self.bus:
            self.bus.send(m.Push(self._bus_id, turn, answers=answers))

    def forget(self, child: Delegation) -> None:
        del self.children[child.key], self.pool.children[child.key]
        if self.pool.by_id.get(child.agent_id) is child:
            del self.pool.by_id[child.agent_id]
        child.forgotten()
        if not (self.children or self.is_open):
            self._closed()

    # For its bus and its run

    def _note_drained(self, turn: Deliverable) -> None:
        if turn.origin and turn.origin.question:
            self.questions.shown(turn.origin.question, None)

    def has_open_question(self) -> bool:
        return bool(self.questions.open)

    def turn_ended(self) -> None:
        if self.bus and not self.rules.keeps_ignored:
            self.questions.report_ignored()

    def give_up_questions(self) -> None:
        if self.bus is None:
            self.questions.give_up()

    def hurry(self) -> None:
        self._send(m.Hurry(self.id))

    def leave_bus(self) -> None:
        """Closes the running children's operations. An answer on its way keeps its own, for the next run."""
        for child in self.children.values():
            if self.bus and child.operation and child.verdict is None:
                self.bus.send(m.Settle(self._bus_id, child.operation))

    def stop(self) -> None:
        self._send(m.Stop(self.id))

    def close(self) -> None:
        if self.pool.scopes.get(self.run) is self:  # further calls of the same run get a new scope
            del self.pool.scopes[self.run]
            self._send(m.CloseScope(self.id))

    def _closed(self) -> None:
        if not self.children:
            self.port.endpoints.pop(self.id, None)
            self.pool.system.disown(self)
        if self.is_open:
            self.is_open = False
            if self.bus:
                self.bus.listeners.remove(self._note_drained)
            if self.run:
                self.run.release()

    # Faults and shutdown

    def depends_on(self, scope: int) -> bool:
        return scope in (self.id, self.rules.id, self._bus_id)

    def purge(self, reason: str) -> None:
        """Tells the supervisor which children hold a slot, since its own list may be wrong."""
        if self.run and self._fault is None:
            logger.error("Delegation broke down: {}", reason)
            self.run.publish(Log("error", f"Delegation broke down: {reason}"))
        self._fault = reason
        if self.pool.scopes.get(self.run) is self:
            del self.pool.scopes[self.run]
        for child in [child for child in self.children.values() if not child.admitted]:
            self._drop(child)
        working = tuple(key for key, child in self.children.items() if not child.wedged)
        self._send(m.Purge(self.id, reason, working, self._bus_id))

    def _clear_up(self, reason: str) -> None:
        """Ends what the actors have forgotten, and gives the bus the answers on record."""
        for child in list(self.children.values()):
            child.stop()
            child.give_up(reason)
        self.questions.cancel_all(reason)
        self._release_batches(wording.internal_fault(reason))
        if self.bus and self.run:
            recorded = self.run.transcript.history.children.by_key.values()
            turns = (child.settled.turn for child in recorded if child.settled and not child.delivered)
            due = [
                (turn.origin.operation, turn)
                for turn in turns
                if turn and turn.origin and turn.origin.operation
            ]
            self.bus.send(m.Disown(self._bus_id, self.id, tuple(due)))

    def shut_down(self) -> None:
        for child in self.children.values():
            child.cancel_scope.stop()
            if child.wedged:
                child.stop()
        if self.run is None:
            self.close()

    def abort(self) -> list[str]:
        self.questions.cancel_all(SHUT_DOWN)
        names = [name for child in list(self.children.values()) for name in child.abort()]
        self._release_batches(wording.SHUTTING_DOWN)
        self._closed()
        return names


def _tally_of(run: RunCore | None) -> tuple[tuple[str, int], ...]:
    state = run.transcript.history.open_run if run else None
    return tuple(state.briefs.items()) if run and state and state.opened.run_id == run.stream.run_id else ()
