"""What has crossed the host's port so far, kept apart from the host's own bookkeeping."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

from retinue.delegation.child import Delegation
from retinue.protocol import Deliverable
from retinue.protocol import messages as m
from retinue.runs.core import RunCore
from retinue.system.future import Future
from retinue.system.port import Port


@dataclass(slots=True, eq=False)
class ScopeFacts:
    id: int
    run: RunCore | None
    pool: m.PoolRules
    bus: int
    parent: "ChildFacts | None"
    stopped: bool = False
    failed: bool = False
    kept: tuple[int, ...] = ()  # the children that the host still had when it failed
    unended: dict[int, "ChildFacts"] = field(default_factory=dict)
    open_batches: dict[int, "BatchFacts"] = field(default_factory=dict)
    open_questions: dict[int, "QuestionFacts"] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class ChildFacts:
    scope: ScopeFacts
    delegation: Delegation
    agent_id: str = ""
    operation: str | None = None
    ended_run: RunCore | None = None  # the delegation lets go of it
    halted: bool = False  # its parent's model was told that it will stop
    told_to_stop: bool = False
    queued: bool = False
    end: m.Ended | None = None

    @property
    def run(self) -> RunCore | None:
        return self.delegation.run or self.ended_run


@dataclass(slots=True, eq=False)
class BatchFacts:
    call_ids: list[str]
    questions: set[int]  # open at some time during the batch, and not answered by it
    by_code: bool = False
    hurried: bool = False  # the person has sent a message
    halts: dict[int, ChildFacts] = field(default_factory=dict)  # by the index of the call
    done: m.BatchDone | None = None


@dataclass(slots=True, eq=False)
class QuestionFacts:
    child: ChildFacts
    message: str
    outcome: Future[Any]
    shown: bool = False
    resolved_at: int | None = None


@dataclass(slots=True, eq=False)
class RunFacts:
    run: RunCore
    seq: int | None = None
    ended: bool = False


class Facts:
    def __init__(self, port: Port) -> None:
        self.port = port
        self.count = 0  # of messages, as a clock
        self.scopes: dict[int, ScopeFacts] = {}
        self.children: dict[int, ChildFacts] = {}
        self.questions: dict[int, QuestionFacts] = {}
        self.runs: dict[RunCore, RunFacts] = {}
        self.slots: dict[int, set[int]] = defaultdict(set)  # pool: children
        self.open_pools: dict[int, None] = {}
        self.starting_calls: set[tuple[RunCore | None, str]] = set()
        self.drains: dict[int, int] = {}  # ticket: when it was sent
        self.said: dict[str, Literal["a call", "a turn"]] = {}  # by operation
        self.withdrawn_from: dict[str, int] = {}  # by operation: the bus of the call that carried it
        self.put_back: set[str] = set()  # operations whose turns no call can withdraw any more
        self.faults: list[m.Fault] = []
        self.deaths: list[m.Address] = []
        self.host_errors: list[str] = []

    def learn(self, message: m.ActorMessage) -> None:
        self.count += 1
        if isinstance(message, m.OpenScope):
            run = self._host_scope(message).run
            parent = self.children.get(getattr(run and run.link, "key", 0)) if message.pool.queues else None
            self.scopes[message.scope] = ScopeFacts(message.scope, run, message.pool, message.bus, parent)
            self.open_pools[message.pool.id] = None
        elif isinstance(message, m.ClosePool):
            self.open_pools.pop(message.scope, None)
        elif isinstance(message, m.Fault):
            self.faults.append(message)
        elif (scope := self.scopes.get(message.scope)) is None:
            self._learn_of_bus(message)
        elif isinstance(message, m.ChildMessage):
            self._learn_of_child(scope, self.children[message.child], message)
        else:
            self._learn_of_scope(scope, message)

    def _learn_of_scope(self, scope: ScopeFacts, message: m.ActorMessage) -> None:
        match message:
            case m.Batch():
                call_ids = [call.call_id for call in message.calls]
                opened = scope.open_batches[message.batch] = BatchFacts(call_ids, set(scope.open_questions))
                opened.hurried = message.hurried
                for index, call in enumerate(message.calls):
                    if isinstance(call, m.Delegate):
                        delegation = self._host_scope(message).children[call.child]
                        self.children[call.child] = ChildFacts(scope, delegation)
                        opened.by_code = call.by_code
                        self.starting_calls.add((scope.run, call.call_id))
                    elif isinstance(call, m.Halt):
                        named = (each for each in scope.unended.values() if each.agent_id == call.agent_id)
                        opened.halts.update((index, child) for child in named)
            case m.BatchDone():
                # A failed scope has answered its own batches.
                if (batch := scope.open_batches.get(message.batch)) and not scope.failed:
                    batch.done = message
                    for index, child in batch.halts.items():
                        child.halted |= not message.verdicts[index].is_error
            case m.Taken():
                if done := scope.open_batches.pop(message.batch).done:
                    self._learn_of_results(scope, done)
            case m.Hurry():
                for batch in scope.open_batches.values():
                    batch.hurried = True
            case m.Abandoned():
                del scope.open_batches[message.batch]
            case m.Ask():
                token = message.question.token
                outcome = self._host_scope(message).questions.open[token].promise
                question = QuestionFacts(
                    self.children[message.question.child], message.question.message, outcome
                )
                self.questions[token] = scope.open_questions[token] = question
                for batch in scope.open_batches.values():
                    batch.questions.add(token)
            case m.Resolved():
                self.questions[message.token].resolved_at = self.count
                scope.open_questions.pop(message.token, None)
                for batch in scope.open_batches.values():
                    if message.call_id in batch.call_ids:
                        batch.questions.discard(message.token)
            case m.Stop() | m.CloseScope():
                scope.stopped = True
            case m.Purge():
                scope.failed, scope.kept = True, message.working
                slots = self.slots[scope.pool.id]
                idle = slots.difference(message.working)  # the rest keep their slots until they have drained
                slots -= {child for child in idle if self.children[child].scope is scope}

    def _learn_of_results(self, scope: ScopeFacts, done: m.BatchDone) -> None:
        for question, _ in done.carried:
            self.questions[question.token].shown = True
        for verdict in done.verdicts:
            if verdict.origin and verdict.origin.operation and not is_stand_in(verdict.text):
                self.said[verdict.origin.operation] = "a call"
                self.withdrawn_from[verdict.origin.operation] = scope.bus

    def _learn_of_child(self, scope: ScopeFacts, child: ChildFacts, message: m.ChildMessage) -> None:
        slots = self.slots[scope.pool.id]
        match message:
            case m.Admitted():
                child.agent_id, child.operation = message.agent_id, message.operation
                child.queued = message.queued
                scope.unended[message.child] = child
                if not (scope.failed or child.queued):
                    slots.add(message.child)
            case m.Dequeued():
                child.queued = False
                if not child.end and (not scope.failed or message.child in scope.kept):
                    slots.add(message.child)
            case m.StopChild() | m.StopSignal():
                child.told_to_stop = True
            case m.Ended():
                child.end, child.ended_run = message, child.run
                scope.unended.pop(message.child, None)
                if message.drained:
                    slots.discard(message.child)
            case m.Drained() | m.Wedged():
                slots.discard(message.child)

    def _learn_of_bus(self, message: m.ActorMessage) -> None:
        match message:
            case m.TakeTurns():
                self.drains[message.ticket] = self.count
            case m.Turns():
                for turn in message.value:
                    if question := self.question_in(turn):
                        question.shown = question.shown or turn.kind == "question"
                    elif operation := operation_in(turn):
                        self.said[operation] = "a turn"
            case m.Restore():
                for turn in message.deliverables:
                    if operation := operation_in(turn):
                        self.put_back.add(operation)
                        if self.said.get(operation) == "a turn":
                            del self.said[operation]

    def holders(self, pool: int, *more: int) -> list[ChildFacts]:
        """Lists the children that count towards `max_live`: those with a slot that they have not lent."""
        seated = [self.children[child] for child in sorted({*self.slots[pool], *more})]
        lenders = {child.scope.parent for child in seated}
        return [child for child in seated if child not in lenders]

    def wedged_lenders(self, pool: int) -> list[int]:
        """Lists the wedged children that have a child with a slot."""
        lenders = {self.children[child].scope.parent for child in self.slots[pool]}
        return [key for key, child in self.children.items() if child in lenders and child.delegation.wedged]

    def question_in(self, turn: Deliverable) -> QuestionFacts | None:
        return self.questions.get(turn.origin.question or 0) if turn.origin else None

    def _host_scope(self, message: m.ActorMessage) -> Any:
        return self.port.endpoints[message.scope]


def operation_in(turn: Deliverable) -> str | None:
    """Gives the operation whose answer a turn is."""
    is_answer = turn.kind == "subagent" and not is_stand_in(turn.body)
    return turn.origin.operation if is_answer and turn.origin else None


def is_stand_in(text: str) -> bool:
    """Whether it reports a child that was given up on, whose real answer may yet follow."""
    return "its outcome is unknown" in text or "(internal-error" in text
