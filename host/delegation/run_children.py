"""The host side of a run scope: it carries out what the actors decide for one run's children."""

import asyncio
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from retinue.actors.wording import AGENT_ENDED
from retinue.delegation import wording
from retinue.delegation.arguments import Control
from retinue.delegation.batch import ParkHooks, PendingBatch
from retinue.delegation.child import Delegation
from retinue.delegation.questions import Questions, cancelled, check_question, outcome_of, outcome_or_cancel
from retinue.delegation.quota import Quota, note_refusal
from retinue.protocol import Deliverable, QuestionOutcome
from retinue.protocol import messages as m
from retinue.protocol.names import TASK
from retinue.protocol.records import SubagentHalted
from retinue.runs.calls import CALL_ID
from retinue.runs.core import RunCore
from retinue.runs.hooks import watching_children
from retinue.system.core import SystemCore
from retinue.system.future import Future, Promise, resolved, spawn
from retinue.system.world import world_of


@dataclass(slots=True)
class Directory:
    """A pool's run scopes, and the newest generation of each agent that has not drained."""

    system: SystemCore
    rules: m.PoolRules
    uses_bus: bool
    keeps_ignored_questions: bool
    of_run: dict[RunCore | None, "RunChildren"] = field(default_factory=dict)
    of_agent: dict[str, tuple["RunChildren", Delegation]] = field(default_factory=dict)

    def place_of(self, run: RunCore | None) -> tuple["RunChildren", Delegation] | tuple[None, None]:
        """The scope in which `run` is a child, and that child, if they are in this pool."""
        link = run.link if run else None
        found = self.of_agent.get(link.agent_id) if link else None
        return found if found and found[1] is link else (None, None)


class RunChildren:
    """It keeps its run from draining until the actors have closed it, and lasts while any child does."""

    def __init__(self, directory: Directory, run: RunCore | None) -> None:
        self._directory, self.run = directory, run
        self.port, self.rules = directory.system.port, directory.rules
        self.id = self.port.new_id()
        self.bus = run.bus if run and directory.uses_bus else None
        self._bus_id = self.bus.id if self.bus else 0
        self.children: dict[int, Delegation] = {}
        self.questions = Questions(run)
        self.is_open = True
        self._batches: dict[int, PendingBatch] = {}
        self._held: dict[int, m.BatchDone] = {}  # by the child whose admission each waits for
        self._fault: str | None = None
        above, parent = directory.place_of(run)
        self.quota: Quota = above.quota if above and above.quota.has_defaults else Quota(run, self.rules)

        self.port.endpoints[self.id] = directory.of_run[run] = self
        directory.system.own(self)
        if run:
            run.join(directory.system)
            run.hold()
            run.scopes += (self,)
        if self.bus:
            self.bus.use()
            self.bus.listeners.append(self._note_drained)
        last_number = run.transcript.history.children.last_number if run else 0
        bus_limit = self.bus.limit if self.bus else 0
        self._send(
            m.OpenScope(
                self.id, self.rules, self._bus_id, bus_limit, last_number, parent.key if parent else 0
            )
        )

    def _send(self, message: m.ActorMessage) -> None:
        self.port.send("composer", message)

    # Batches

    async def submit(self, calls: Sequence[Delegation | Control], hooks: ParkHooks) -> tuple[m.Verdict, ...]:
        key = self.port.new_id()
        batch = self._batches[key] = PendingBatch(self.run, calls, *hooks)
        hurried = (
            any(each.urgent for each in self.run.transcript.history.inbox.values()) if self.run else False
        )
        self._send(m.Batch(self.id, key, tuple(self._enter(call, batch) for call in calls), hurried))
        try:
            done = await batch.wait()
        except asyncio.CancelledError:
            self._abandon(key, batch)
            raise
        self._take(key, batch, done)
        return done.verdicts

    def _enter(self, call: Delegation | Control, batch: PendingBatch) -> m.Delegate | Control:
        if isinstance(call, m.Answer):
            return msgspec.structs.replace(call, seen=self.questions.meant(call.agent_id))
        if isinstance(call, m.Halt) and (child := self.child(call.agent_id)):
            self._note_halt(child)
        if not isinstance(call, Delegation):
            return call
        call.key = key = self.port.new_id()
        call.home, call.parent, call.context = self, self.run, batch.context
        if self.run:
            call.cancel_scope.parent = self.run.cancel_scope
            call.hooks += watching_children(self.run.hooks)
        self.children[key] = call
        return m.Delegate(
            self.id,
            call.call_id,
            call.tool,
            key,
            call.agent_type,
            call.prompt,
            call.label,
            call.background,
            call.agent_id or None,
            call.earlier is not None,
            call.order is not None,
        )

    def _finish_batch(self, done: m.BatchDone) -> None:
        """An interim result can overtake its child's admission. Stored first, it would name a child that a
        crash then loses.
        """
        if (batch := self._batches.get(done.batch)) is None:
            return
        for call in reversed(batch.calls):
            if isinstance(call, Delegation) and not call.admitted and call.key in self.children:
                self._held[call.key] = done
                return
        batch.finish(done)

    def _take(self, key: int, batch: PendingBatch, done: m.BatchDone) -> None:
        del self._batches[key]
        self._send(m.Taken(self.id, key))
        for question, call_id in done.carried:
            self.questions.carried(question, call_id)
        for token in done.listed:
            self.questions.listed(token)
        for call, verdict in zip(batch.calls, done.verdicts, strict=True):
            if self.run and self.run.rounds and not getattr(call, "order", None):
                self.run.rounds.note_answer(call.call_id, verdict.origin)
            if self.bus and verdict.origin and verdict.origin.operation:
                # Sent from here, so that it reaches the bus before the caller's next drain.
                self.bus.send(m.Settle(self._bus_id, verdict.origin.operation, collected=True))

    def _abandon(self, key: int, batch: PendingBatch) -> None:
        del self._batches[key]
        self._send(m.Abandoned(self.id, key))
        for call in batch.calls:
            if isinstance(call, Delegation):
                call.cancel_scope.stop()
        batch.unpark_all()

    def _release_batches(self, text: str) -> None:
        """Answers the open batches with `text`, when the composer no longer will."""
        for key, batch in self._batches.items():
            verdicts = [getattr(call, "verdict", None) or m.Verdict(text, True) for call in batch.calls]
            batch.finish(m.BatchDone(self.id, key, tuple(verdicts)))

    # From the actors

    def receive(self, message: m.ActorMessage) -> None:
        if isinstance(message, m.ChildMessage):
            if child := self.children.get(message.child):
                self._command(child, message)
        elif isinstance(message, m.BatchDone):
            self._finish_batch(message)
        elif isinstance(message, (m.Parked, m.Unparked)):
            if batch := self._batches.get(message.batch):
                batch.receive(message)
        elif isinstance(message, m.Resolved):
            self.questions.resolve(message)
        elif isinstance(message, m.Purge):
            self._clear_up(message.reason)
        elif isinstance(message, m.ScopeClosed):
            if self._fault:  # it may have overtaken the purge
                self._clear_up(self._fault)
            self._release_batches(wording.RUN_OVER)
            self.questions.cancel_all(AGENT_ENDED)
            self._closed()

    def _command(self, child: Delegation, message: m.ChildMessage) -> None:
        match message:
            case m.Admitted():
                self._admit(child, message)
            case m.Dequeued() if child.slot:
                child.slot.resolve(None)
            case m.NotAdmitted():
                if message.by_limit and self.run:
                    note_refusal(self.run, child, message.text)
                self._drop(child)
            case m.StopChild():
                child.stop()
            case m.StartGrace():
                child.start_grace(message)
            case m.GiveUp():
                child.give_up(message.fault)
            case m.Wedged():
                child.wedged = True
                child.show("wedged")

    def _admit(self, child: Delegation, admitted: m.Admitted) -> None:
        child.agent_id, child.operation, child.admitted = admitted.agent_id, admitted.operation, True
        self._directory.of_agent[child.agent_id] = (self, child)
        if admitted.queued:
            child.slot = Promise(self.port.loop)
        if admitted.stopped:
            child.cancel_scope.stop()
        if child.earlier:
            self._reopen_question(child)
        child.start()
        if done := self._held.pop(admitted.child, None):
            self._finish_batch(done)

    def _drop(self, child: Delegation) -> None:
        if self.run and child.is_new_agent:
            self.quota.count(self.run, child, -1)
        self.forget(child)

    # For its children

    def child(self, agent_id: str) -> Delegation | None:
        home, child = self._directory.of_agent.get(agent_id, (None, None))
        return child if home is self else None

    def ask(self, child: Delegation, message: str, schema: Any) -> Future[QuestionOutcome]:
        """From any thread."""
        try:
            schema_text = check_question(message, schema)
        except ValueError as refusal:
            return resolved(cancelled(str(refusal)))
        call_id = CALL_ID.get()

        def post(promise: Promise[QuestionOutcome]) -> None:
            asked_in = child.run.transcript.history.call_key(call_id) if child.run else None
            if kept := self.questions.kept_for(asked_in):
                kept.add_done_callback(lambda outcome: promise.resolve(outcome.get()))
            elif child.ending:
                promise.resolve(cancelled(AGENT_ENDED))
            elif child.order and not self.bus:  # its parent has no model, or no way to reach it during a call
                relay = functools.partial(child.order.relay, child.agent_id, message, schema, asked_in)
                relayed = child.context.copy().run(spawn, self.port.loop, relay)
                relayed.add_done_callback(lambda _: promise.resolve(outcome_or_cancel(relayed)))
            else:
                self._post(child, message, schema_text, promise, asked_in)

        return self.port.hand_over(post, cancelled("the system has shut down"))

    def _post(
        self,
        child: Delegation,
        message: str,
        schema: str | None,
        promise: Promise[QuestionOutcome],
        asked_in: str | None,
        shown: int = 0,
    ) -> None:
        may_ask_user = bool(self.run and self.run.rounds and self.run.rounds.may_ask_user)
        now, escape = world_of(self.port.loop).now(), child.tool != TASK
        question = m.Question(
            self.port.new_id(), child.key, child.agent_id, message, schema, now, escape, may_ask_user, shown
        )
        self.questions.add(question, child, promise, asked_in)
        self.port.send("supervisor", m.Ask(self.id, question))
        if self.run and self.run.rounds and self.run.transcript.history.side_calls:
            self.run.rounds.hurry()

    def _reopen_question(self, child: Delegation) -> None:
        """Puts a resumed child's question again, as the parent may answer before the child asks anew."""
        assert child.earlier and self.run
        asked, own = child.earlier.asked, self.run.transcript.of_unsettled(child.earlier)
        key = asked and asked.question.asked_in
        if not (asked and key and own and any(key == call.key for call in own.history.open_calls())):
            return
        if asked.answer:
            self.questions.keep_for(key, resolved(outcome_of(asked.answer)))
        else:
            promise: Promise[QuestionOutcome] = Promise(self.port.loop)
            schema = check_question(asked.question.message, asked.question.schema)
            self.questions.keep_for(key, promise)
            self._post(child, asked.question.message, schema, promise, key, asked.shown)

    def halt(self, child: Delegation) -> None:
        self._note_halt(child)
        self._send(m.StopChild(self.id, child.key))

    def _note_halt(self, child: Delegation) -> None:
        if self.run and not (child.ending or child.cancel_scope.stopped):
            self.run.record(SubagentHalted(agent_id=child.agent_id, generation=child.generation))
        child.cancel_scope.stop()

    def push(self, turn: Deliverable) -> None:
        if self.bus:
            self.bus.send(m.Push(self._bus_id, turn))

    def forget(self, child: Delegation) -> None:
        del self.children[child.key]
        if self.child(child.agent_id) is child:
            del self._directory.of_agent[child.agent_id]
            self.questions.forget(child.agent_id)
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
        if self.bus and not self._directory.keeps_ignored_questions:
            for question in self.questions.take_ignored():
                self.port.send("broker", m.Ignored(self.id, question.child, question.token))

    def hurry(self) -> None:
        self._send(m.Hurry(self.id))

    def leave_bus(self) -> None:
        """An answer that is already on its way keeps its operation, and so reaches the next run."""
        for child in self.children.values():
            if self.bus and child.operation and child.verdict is None:
                self.bus.send(m.Settle(self._bus_id, child.operation))

    def stop(self) -> None:
        self._send(m.Stop(self.id))

    def close(self) -> None:
        if self._retire():
            self._send(m.CloseScope(self.id))

    def _retire(self) -> bool:
        """Further calls of the same run get a new scope. False if that was so already."""
        in_use = self._directory.of_run.get(self.run) is self
        if in_use:
            del self._directory.of_run[self.run]
        return in_use

    def _closed(self) -> None:
        if not self.children:
            self.port.endpoints.pop(self.id, None)
            self._directory.system.disown(self)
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
        """The supervisor ends the children. It is told which there are, since its own list may be wrong."""
        if self.run and self._fault is None:
            self.run.log_error(f"Delegation broke down: {reason}")
        self._fault = reason
        self._retire()
        for child in [child for child in self.children.values() if not child.admitted]:
            self._drop(child)
        self._send(m.Purge(self.id, reason, tuple(self.children), self._bus_id))

    def _clear_up(self, reason: str) -> None:
        """Resolve the futures that the actors have forgotten, and give the bus the answers on record."""
        for child in list(self.children.values()):  # the supervisor's word for that may still be on its way
            if child.verdict is None:
                child.stop()
                child.give_up(reason)
        self.questions.cancel_all(reason)
        self._release_batches(wording.internal_fault(reason))
        if self.bus and self.run:
            reports = (
                child.settled
                for child in self.run.transcript.history.children.by_key.values()
                if not child.delivered
            )
            turns = (report.turn for report in reports if report and report.turn)
            due = tuple(
                (turn.origin.operation, turn) for turn in turns if turn.origin and turn.origin.operation
            )
            self.bus.send(m.Disown(self._bus_id, self.id, due))

    def shut_down(self) -> None:
        for child in self.children.values():
            child.cancel_scope.stop()
            if child.wedged:
                child.stop()
        if self.run is None:
            self.close()

    def abort(self) -> list[str]:
        self.questions.cancel_all("the system has shut down")
        names = [name for child in list(self.children.values()) for name in child.abort()]
        self._release_batches(wording.SHUTTING_DOWN)
        self._closed()
        return names
