"""The composer: what each tool call is answered with, and when a batch returns.

A call is *unready* until the supervisor or the broker has ruled on it. It is then answered, or it *waits* for
its child. A batch with no unready call returns when nothing waits, or as a wave of interim results when a
question is open or the person has spoken. It is kept until the host says whether it took the results, so that
what an abandoned batch carried can go another way.

All that the host and the supervisor tell each other passes through here, so none of it changes its order.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from retinue.actors import wording
from retinue.actors.logic import Logic
from retinue.protocol import messages as m

ANSWERS_KEPT = 256  # of those that have been handed over; a transcript knows the earlier ones


@dataclass(slots=True, eq=False)
class Child:
    key: int
    agent_id: str = ""
    operation: str | None = None
    starting_call: "Call | None" = None  # until it is ready
    waiters: "tuple[Call, ...]" = ()
    verdict: m.Verdict | None = None
    background: bool = False
    queued: bool = False
    stopped: bool = False
    handed_over: bool = False


@dataclass(slots=True, eq=False)
class Call:
    batch: "OpenBatch"
    index: int
    child: Child
    parked: bool = False


@dataclass(slots=True, eq=False)
class OpenBatch:
    """A batch that has not returned yet. `held` has the operations whose answers its results carry."""

    id: int
    hurried: bool
    verdicts: dict[int, m.Verdict] = field(default_factory=dict)
    unready: int = 0
    waiting: dict[int, Call] = field(default_factory=dict)
    to_park: list[Call] = field(default_factory=list)
    started: list[Child] = field(default_factory=list)
    held: list[str] = field(default_factory=list)
    may_carry: bool = False
    by_code: bool = False  # no model reads its results, so it carries no question
    state: Literal["open", "fetching questions", "done"] = "open"


@dataclass(slots=True, eq=False)
class Waits:
    """These are one run scope's calls and children. `asking` has the token of each open question."""

    id: int
    bus: int
    park_hooks: bool
    batches: dict[int, OpenBatch] = field(default_factory=dict)
    running: dict[int, Child] = field(default_factory=dict)
    by_id: dict[str, Child] = field(default_factory=dict)
    handed_over: deque[Child] = field(default_factory=deque)
    asking: dict[int, int] = field(default_factory=dict)


class Composer(Logic):
    address = "composer"
    purge_goes_to = ("supervisor", "broker")

    def __init__(self) -> None:
        super().__init__()
        self.scopes: dict[int, Waits] = {}

    def is_empty(self) -> bool:
        return not self.scopes

    # What only passes through

    def on_way_to_supervisor(self, message: m.Drained | m.Wedged | m.ClosePool | m.Ping) -> None:
        self.tell("supervisor", message)

    def on_way_to_broker(self, message: m.ListQuestions) -> None:
        self.tell("broker", message)

    def on_way_to_host(self, message: m.Dequeued | m.StopSignal | m.Flag) -> None:
        self.tell("host", message)

    # Scopes

    def on_open_scope(self, message: m.OpenScope) -> None:
        self.scopes[message.scope] = Waits(message.scope, message.bus, message.pool.park_hooks)
        self.tell("supervisor", message)

    def on_stop(self, message: m.Stop | m.CloseScope) -> None:
        if scope := self.scopes.get(message.scope):
            for child in scope.running.values():
                self.silence(scope, child)
        self.tell("supervisor", message)

    def on_scope_closed(self, message: m.ScopeClosed) -> None:
        if scope := self.scopes.pop(message.scope, None):
            for batch in scope.batches.values():
                self.unhold(scope, batch)
        if message.bus:
            # By way of the bus, to follow the scope's turns, and back again, to follow any fault of ours.
            self.tell("bus", m.Relay(message.bus, "composer", m.ScopeClosed(message.scope)))
        else:
            self.tell("host", message)

    def on_purge(self, message: m.Purge) -> None:
        self.scopes.pop(message.scope, None)

    # Batches

    def on_batch(self, message: m.Batch) -> None:
        if (scope := self.scopes.get(message.scope)) is None:
            return
        batch = scope.batches[message.batch] = OpenBatch(message.batch, message.hurried)
        for index, call in enumerate(message.calls):
            if isinstance(call, m.Delegate):
                child = scope.running[call.child] = Child(call.child, background=call.background)
                child.starting_call = Call(batch, index, child)
                batch.started.append(child)
                batch.by_code = call.by_code
                batch.unready += 1
                self.tell("supervisor", call)
            elif verdict := self.control(scope, batch, index, call):
                batch.verdicts[index] = verdict
        self.advance(scope, batch)

    def control(self, scope: Waits, batch: OpenBatch, index: int, call: m.Control) -> m.Verdict | None:
        """Carries out a call about an earlier child, and gives its result if that is known at once."""
        child = scope.by_id.get(call.agent_id)
        if end := child.verdict if child else call.recorded:
            if child:
                _hand_over(scope, child)
            return end if isinstance(call, m.Wait) else m.Verdict(wording.already_ended(call.agent_id), True)
        if child is None:
            return m.Verdict(wording.unknown_agent(call.agent_id), True)
        if isinstance(call, m.Halt):
            self.stop_child(scope, child)
            return m.Verdict(wording.stopping(child.agent_id))
        if isinstance(call, m.Wait):
            self.wait(scope, Call(batch, index, child))
        else:
            batch.unready += 1
            self.tell("broker", m.Offer(scope.id, child.key, batch.id, index, call))
        return None

    def on_hurry(self, message: m.Hurry) -> None:
        if scope := self.scopes.get(message.scope):
            for batch in scope.batches.values():
                batch.hurried = True
                self.advance(scope, batch)

    def wait(self, scope: Waits, call: Call) -> None:
        call.batch.waiting[call.index] = call
        call.child.waiters += (call,)
        if scope.park_hooks:
            call.batch.to_park.append(call)

    def answer(self, scope: Waits, call: Call, verdict: m.Verdict, outcome: m.ParkOutcome) -> None:
        call.batch.verdicts[call.index] = verdict
        del call.batch.waiting[call.index]
        if call.parked:
            self.tell("host", m.Unparked(scope.id, call.batch.id, call.index, outcome))

    def advance(self, scope: Waits, batch: OpenBatch) -> None:
        if batch.state != "open":
            return
        if batch.to_park and not scope.asking:
            for call in batch.to_park:
                if call.index in batch.waiting:
                    call.parked = True
                    self.tell("host", m.Parked(scope.id, batch.id, call.index, call.child.agent_id))
            batch.to_park.clear()
        if batch.unready or (batch.by_code and batch.waiting):
            return
        if not batch.waiting:
            self.finish(scope, batch)
        elif scope.asking:
            batch.state, batch.may_carry = "fetching questions", True
            self.tell("broker", m.Carry(scope.id, batch.id))
        elif batch.hurried:
            self.release_wave(scope, batch, [], [])

    def finish(
        self,
        scope: Waits,
        batch: OpenBatch,
        carried: tuple[tuple[m.Question, int], ...] = (),
        listed: tuple[int, ...] = (),
    ) -> None:
        batch.state = "done"
        verdicts = tuple([batch.verdicts[index] for index in range(len(batch.verdicts))])
        self.tell("host", m.BatchDone(scope.id, batch.id, verdicts, carried, listed))
        self.announce_if_uncarried(scope)

    def on_taken(self, message: m.Taken) -> None:
        if scope := self.scopes.get(message.scope):
            del scope.batches[message.batch]

    def on_abandoned(self, message: m.Abandoned) -> None:
        if (scope := self.scopes.get(message.scope)) is None:
            return
        batch = scope.batches.pop(message.batch)
        for call in batch.waiting.values():
            _leave(call)
        for child in batch.started:
            child.starting_call = None
            if child.key in scope.running and not child.stopped:
                self.stop_child(scope, child)
        self.unhold(scope, batch)
        if batch.may_carry:
            self.tell("broker", m.Uncarry(scope.id, batch.id))
        self.announce_if_uncarried(scope)

    def unhold(self, scope: Waits, batch: OpenBatch) -> None:
        for operation in batch.held:
            self.tell("bus", m.Unhold(scope.bus, operation))

    # Children

    def on_refused(self, message: m.NotAdmitted) -> None:
        self.tell("host", message)
        if scope := self.scopes.get(message.scope):
            self.rule_on_start(scope, scope.running.pop(message.child), m.Verdict(message.text, True))

    def on_admitted(self, message: m.Admitted) -> None:
        if scope := self.scopes.get(message.scope):
            self.tell("host", message)
            child = scope.by_id[message.agent_id] = scope.running[message.child]
            child.agent_id, child.operation, child.queued = (
                message.agent_id,
                message.operation,
                message.queued,
            )
            if not child.background:
                self.rule_on_start(scope, child, None)

    def on_started(self, message: m.Started) -> None:
        if scope := self.scopes.get(message.scope):
            child = scope.running[message.child]
            self.rule_on_start(scope, child, wording.started(child.agent_id, bool(scope.bus), child.queued))

    def rule_on_start(self, scope: Waits, child: Child, verdict: m.Verdict | None) -> None:
        """Makes the call that started `child` ready: answered with `verdict`, or else waiting."""
        call, child.starting_call = child.starting_call, None
        if call:
            call.batch.unready -= 1
            if verdict is None:
                self.wait(scope, call)
            else:
                call.batch.verdicts[call.index] = verdict
            self.advance(scope, call.batch)

    def on_stop_child(self, message: m.StopChild) -> None:
        scope = self.scopes.get(message.scope)
        if scope and (child := scope.running.get(message.child)):
            self.silence(scope, child)
        self.tell("supervisor", message)

    def stop_child(self, scope: Waits, child: Child) -> None:
        self.on_stop_child(m.StopChild(scope.id, child.key))

    def on_ended(self, message: m.Ended) -> None:
        if message.drained:
            self.tell("supervisor", m.Drained(message.scope, message.child))
        if (scope := self.scopes.get(message.scope)) is None:
            return
        child = scope.running.pop(message.child)
        child.verdict = message.verdict
        waiters, child.waiters = child.waiters, ()
        if child.operation:
            carriers = (*waiters, child.starting_call) if child.starting_call else waiters
            for call in carriers:
                call.batch.held.append(child.operation)
            self.tell("bus", m.Settle(scope.bus, child.operation, message.turn, held=bool(carriers)))
        self.sweep(scope, child, wording.AGENT_ENDED)
        if waiters or child.operation:
            _hand_over(scope, child)
        for call in waiters:
            self.answer(scope, call, message.verdict, message.ending)
        if child.starting_call:
            self.rule_on_start(scope, child, message.verdict)
        for call in waiters:
            self.advance(scope, call.batch)

    # Questions

    def on_ask(self, message: m.Ask) -> None:
        if (scope := self.scopes.get(message.scope)) is None:
            return
        question, asker = message.question, scope.running.get(message.question.child)
        if asker is None or asker.stopped:
            reason = wording.AGENT_STOPPED if asker else wording.AGENT_ENDED
            self.tell("host", m.Resolved(scope.id, question.token, "cancel", reason=reason))
            return
        scope.asking[asker.key] = question.token
        self.tell("broker", message)

    def on_ignored(self, message: m.Ignored) -> None:
        """Passes it on, so that it cannot overtake a question that was put again after a restart."""
        self.tell("broker", message)

    def on_question_opened(self, message: m.QuestionOpened) -> None:
        scope = self.scopes.get(message.scope)
        if scope and message.child in scope.asking:
            self.offer_question(scope, scope.running[message.child])

    def offer_question(self, scope: Waits, asker: Child) -> None:
        """Offers a question to the open batches. The asker's own goes first, and so carries it."""
        for batch in (*(call.batch for call in asker.waiters), *scope.batches.values()):
            self.advance(scope, batch)
        self.announce_if_uncarried(scope)

    def silence(self, scope: Waits, child: Child) -> None:
        """Takes away the question of a child that is being stopped, and lets it put no other."""
        child.stopped = True
        self.sweep(scope, child, wording.AGENT_STOPPED)

    def on_sweep(self, message: m.Sweep) -> None:
        scope = self.scopes.get(message.scope)
        if scope and (child := scope.running.get(message.child)):
            self.sweep(scope, child, message.reason)

    def sweep(self, scope: Waits, child: Child, reason: str) -> None:
        if scope.asking.pop(child.key, None):
            self.tell("broker", m.Sweep(scope.id, child.key, reason))

    def on_question_closed(self, message: m.QuestionClosed) -> None:
        scope = self.scopes.get(message.scope)
        if scope and scope.asking.get(message.child) == message.token:  # or the child has asked another
            del scope.asking[message.child]

    def on_judged(self, message: m.Judged) -> None:
        if message.resolved:
            self.tell("host", message.resolved)
        scope = self.scopes.get(message.scope)
        if scope and (batch := scope.batches.get(message.batch)):
            batch.verdicts[message.index] = message.verdict
            batch.unready -= 1
            self.advance(scope, batch)

    def on_carried(self, message: m.Carried) -> None:
        scope = self.scopes.get(message.scope)
        if scope is None or (batch := scope.batches.get(message.batch)) is None:
            return
        batch.state = "open"
        fresh = [question for question in message.fresh if question.child in scope.asking]
        known = [question for question in message.known if question.child in scope.asking]
        if batch.waiting and (fresh or known):
            self.release_wave(scope, batch, fresh, known)
            return
        if fresh:
            self.tell("broker", m.Uncarry(scope.id, batch.id))
        self.advance(scope, batch)

    def release_wave(
        self, scope: Waits, batch: OpenBatch, fresh: list[m.Question], known: list[m.Question]
    ) -> None:
        calls = sorted(batch.waiting.values(), key=lambda call: call.index)
        first_for_child = {call.child.key: call for call in reversed(calls)}
        in_full: dict[Call, list[m.Question]] = {}
        for question in fresh:
            in_full.setdefault(first_for_child.get(question.child, calls[0]), []).append(question)
        questions = known + fresh
        for call in calls:
            own, asking = in_full.get(call, []), call.child.key in scope.asking
            verdict = wording.interim(call.child.agent_id, asking, own, questions, bool(scope.bus))
            _leave(call)
            self.answer(scope, call, verdict, "interim")
        carried = tuple((question, call.index) for call, own in in_full.items() for question in own)
        self.finish(scope, batch, carried, tuple(question.token for question in known))

    def announce_if_uncarried(self, scope: Waits) -> None:
        if scope.bus and scope.asking and all(b.state == "done" or b.by_code for b in scope.batches.values()):
            self.tell("broker", m.Announce(scope.id))


def _hand_over(scope: Waits, child: Child) -> None:
    if child.handed_over:
        return
    child.handed_over = True
    scope.handed_over.append(child)
    if len(scope.handed_over) > ANSWERS_KEPT:
        oldest = scope.handed_over.popleft()
        if scope.by_id.get(oldest.agent_id) is oldest:
            del scope.by_id[oldest.agent_id]


def _leave(call: Call) -> None:
    call.child.waiters = tuple(waiter for waiter in call.child.waiters if waiter is not call)
