"""The host side of a run scope: it carries out what the actors decide for one run's children."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from retinue.actors.wording import AGENT_ENDED
from retinue.delegation import wording
from retinue.delegation.arguments import Control
from retinue.delegation.batch import ParkHooks, PendingBatch
from retinue.delegation.child import Delegation
from retinue.delegation.questions import Questions
from retinue.protocol import Deliverable, RunResult
from retinue.protocol import messages as m
from retinue.runs.run import Run

if TYPE_CHECKING:
    from retinue.delegation.pool import Pool


class Scope:
    """It keeps its run from draining until the actors have closed it, and lasts while any child does."""

    def __init__(self, pool: "Pool", run: Run | None) -> None:
        self.pool, self.run, self._port = pool, run, pool.port
        self.id = pool.port.new_id()
        self.bus = run._bus if run and pool.uses_bus else None
        self._bus_id = self.bus._id if self.bus else 0
        self.children: dict[int, Delegation] = {}
        self.questions = Questions(run)
        self.unheard: dict[str, Deliverable] = {}  # answers on their way to the model, by operation
        self.failed = False
        self._batches: dict[int, PendingBatch] = {}
        self._is_open = True
        self._closing = False
        self._tidy = self.bus is None  # and every child's call has come back after its slot was freed
        self._patience: asyncio.TimerHandle | None = None

        self._port.endpoints[self.id] = self
        pool.system._own(self)
        if run:
            run._join(pool.system)
            run._hold()
            run._scopes += (self,)
        if self.bus:
            self.bus._use()
            self.bus._listeners.append(self)
        limit = self.bus._limit if self.bus else 0
        last_number = run._session._last_agent_number if run and run._session else 0
        self._port.send("composer", m.OpenScope(self.id, pool.rules, self._bus_id, limit, last_number))

    def send(self, message: m.ActorMessage) -> None:
        self._port.send("supervisor", message)

    # Batches

    async def submit(self, calls: Sequence[Delegation | Control], hooks: ParkHooks) -> tuple[m.Verdict, ...]:
        key = self._port.new_id()
        batch = self._batches[key] = PendingBatch(self.run, calls, *hooks)
        self._port.send("composer", m.Batch(self.id, key, tuple(self._enter(call, batch) for call in calls)))
        try:
            done = await batch.wait()
        except asyncio.CancelledError:
            self._abandon(key, batch)
            raise
        self._take(key, batch, done)
        return done.verdicts

    def _enter(self, call: Delegation | Control, batch: PendingBatch) -> m.Delegate | Control:
        if isinstance(call, m.Respond):
            return msgspec.structs.replace(call, seen=self.questions.meant(call.agent_id))
        if isinstance(call, m.Halt) and (child := self.pool.by_id.get(call.agent_id)) and child.scope is self:
            child.mark_stopped()
        if not isinstance(call, Delegation):
            return call
        call.key = key = self._port.new_id()
        call.scope, call.parent, call.context = self, self.run, batch.context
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
        )

    def _take(self, key: int, batch: PendingBatch, done: m.BatchDone) -> None:
        del self._batches[key]
        self._port.send_unhurried("composer", m.Taken(self.id, key))
        for question, call_id in done.carried:
            self.questions.carried(question, call_id)
        answers = self.run._answers if self.run else None
        for call, verdict in zip(batch.calls, done.verdicts, strict=True):
            if isinstance(call, Delegation):
                call.call_is_open = False
                self._tidy = self._tidy and verdict.origin is not None
            if answers is not None:
                if verdict.origin:
                    answers[call.call_id] = verdict
                else:
                    answers.pop(call.call_id, None)
            if self.bus and verdict.origin and (operation := verdict.origin.operation):
                # Sent from here, so that it reaches the bus before the caller's next drain.
                self.unheard.pop(operation, None)
                collected = m.Settle(self._bus_id, operation, collected=True)
                self._port.send("bus", collected)
                self._port.keep_to_repeat("bus", collected)

    def _abandon(self, key: int, batch: PendingBatch) -> None:
        del self._batches[key]
        self._tidy = False
        self._port.send("composer", m.Abandoned(self.id, key))
        for call in batch.calls:
            if isinstance(call, Delegation):
                call.call_is_open = False
                call.mark_stopped()
                if self.run and self.run._answers:  # whatever result the call gets now is not the child's
                    self.run._answers.pop(call.call_id, None)
        batch.unpark_all()

    def _fail_batches(self, text: str) -> None:
        for key, batch in self._batches.items():
            verdicts = [getattr(call, "verdict", None) or m.Verdict(text, True) for call in batch.calls]
            batch.finish(m.BatchDone(self.id, key, tuple(verdicts)))

    # From the actors

    def receive(self, message: m.ActorMessage) -> None:
        if isinstance(message, m.ChildMessage):
            if child := self.children.get(message.child):
                self._command(child, message)
        elif isinstance(message, (m.BatchDone, m.Parked, m.Unparked)):
            if batch := self._batches.get(message.batch):
                match message:
                    case m.BatchDone():
                        batch.finish(message)
                    case m.Parked():
                        batch.park(message)
                    case m.Unparked():
                        batch.unpark(message.index, message.outcome)
        elif isinstance(message, m.Resolved):
            self.questions.resolve(message)
        elif isinstance(message, m.ScopeClosed):
            self._fail_batches(wording.RUN_OVER)
            self.questions.cancel_all(AGENT_ENDED)
            self._closed()

    def _command(self, child: Delegation, message: m.ChildMessage) -> None:
        match message:
            case m.Admitted():
                child.start(message)
            case m.Refused():
                self.forget(child)
            case m.StopChild():
                child.stop()
            case m.StartGrace():
                child.start_grace(message)
            case m.GiveUp():
                child.give_up(RunResult("failed", reason="unstoppable"), "unstoppable")
            case m.Wedged():
                child.wedged = True
                child.show("wedged")

    # From its children

    def child_ended(self, child: Delegation, turn: Deliverable | None, drained: bool) -> None:
        assert child.verdict and child.ending
        run = self.run
        self._tidy = self._tidy and drained
        if run and run._stopping:
            turn = None  # a run that is ending closes what is open
        if turn and child.operation:
            self.unheard[child.operation] = turn
        elif run and run._answers is not None and child.call_is_open:
            run._answers[child.call_id] = child.verdict  # kept even if the batch never returns
        if not self.failed:
            self.send(m.Ended(self.id, child.key, child.verdict, turn, child.ending, drained))

    def push_late(self, turn: Deliverable) -> None:
        if self.bus and self.run and not self.run._stopping:
            self._port.send("bus", m.Push(self._bus_id, turn))

    def forget(self, child: Delegation) -> None:
        del self.children[child.key]
        if self.pool.by_id.get(child.agent_id) is child:
            del self.pool.by_id[child.agent_id]
        child.forgotten()
        if not self.children and (self.failed or not self._is_open):
            if self.failed:
                self._purge()
            self._closed()

    # From its bus and its run

    def drained(self, deliverable: Deliverable) -> None:
        extras = dict(deliverable.extras)
        if deliverable.kind == "subagent":
            self.unheard.pop(extras.get("operation", ""), None)
        elif deliverable.kind in ("question", "reminder") and extras.get("token", "").isdecimal():
            self.questions.shown(int(extras["token"]), None)

    def turn_ended(self) -> None:
        if self.bus:
            for question in self.questions.take_ignored():
                self._port.send("broker", m.Ignored(self.id, question.child, question.token))

    def stop(self) -> None:
        self._port.send("composer", m.Stop(self.id))

    def close(self) -> None:
        if not (self._closing or self.failed):
            self._closing = True
            self._retire()
            if self._tidy and not (self.children or self._batches or self.questions.open):
                self._port.forget("composer", m.DropScope(self.id))
                self._closed()
            else:
                self._port.send("composer", m.CloseScope(self.id))

    def _retire(self) -> None:
        """Further calls of the same run get a new scope."""
        if self.pool.scopes.get(self.run) is self:
            del self.pool.scopes[self.run]

    def _closed(self) -> None:
        if self._patience:
            self._patience.cancel()
        if not self.children and self.id in self._port.endpoints:
            del self._port.endpoints[self.id]
            self._port.keep_to_repeat("composer", m.Purge(self.id, self._bus_id))
            self.pool.system._disown(self)
        if self._is_open:
            self._is_open = False
            if self.bus:
                self.bus._listeners.remove(self)
            if self.run:
                self.run._release()

    # Faults and shutdown

    def depends_on(self, scope: int) -> bool:
        return scope in (self.id, self.pool.rules.id, self._bus_id)

    def fail(self, reason: str) -> None:
        """End everything from this side, relying on no actor."""
        first_time, self.failed = not self.failed, True
        self._retire()
        if first_time and self.run:
            self.run._log_error(f"Delegation broke down: {reason}")
        self.questions.cancel_all(reason)
        for child in list(self.children.values()):
            if self.pool.by_id.get(child.agent_id) is not child and child.ending is None:
                self.forget(child)  # not admitted yet
            else:
                child.stop()
                child.give_up(RunResult("failed", reason="internal-error", detail=reason), "error")
        self._fail_batches(wording.internal_fault(reason))
        if self.bus:  # also on the road that a drain or a cancel takes, which is shorter than the purge's
            for operation, turn in self.unheard.items():
                self._port.send("bus", m.Settle(self._bus_id, operation, turn))
        self._purge()
        if not self.children:
            self._closed()
        elif first_time and self._is_open:
            self._patience = self._port.loop.call_later(self.pool.rules.drain_grace, self._closed)

    def _purge(self) -> None:
        turns = tuple(self.unheard.items())
        self._port.purge(m.Purge(self.id, self._bus_id, tuple(self.children), turns))

    def _shut_down(self) -> None:
        for child in self.children.values():
            child.mark_stopped()
            if child.wedged:
                child.stop()
        if self.run is None:
            self.close()

    def _abort(self) -> list[str]:
        self.questions.cancel_all("the system has shut down")
        names = [name for child in list(self.children.values()) for name in child.abort()]
        self._fail_batches(wording.SHUTTING_DOWN)
        self._closed()
        return names
