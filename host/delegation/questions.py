"""The host side of a scope's questions: their futures, their records, and what the model has seen."""

import asyncio
from collections import Counter
from typing import Any, NamedTuple

import msgspec

from retinue.actors.wording import AGENT_ENDED, ALREADY_ASKING
from retinue.delegation.child import Asked, Delegation, KeptQuestion
from retinue.protocol import QuestionOutcome
from retinue.protocol import messages as m
from retinue.protocol.names import TASK
from retinue.protocol.records import EXCERPT_LIMIT, SubagentAnswered, SubagentQuestion
from retinue.protocol.schemas import schema_problem
from retinue.protocol.text import excerpt
from retinue.runs.calls import CALL_ID
from retinue.runs.core import RunCore
from retinue.runs.parts import Order
from retinue.system.future import Future, Promise, resolved, start_task
from retinue.system.port import Port
from retinue.system.world import world_of
from retinue.transcript import children

SHUT_DOWN = "the system has shut down"
CALL_ENDED = "the call that asked has ended"
TURN_ENDED = "the parent has ended its turn"
NO_QUESTION = -1
_WITHDRAWN = m.Resolved(0, 0, "cancel", reason=CALL_ENDED)


class _Asking(NamedTuple):
    """This is a question on its way to the parent. `schema` is JSON text, and the rest is as in `Asked`."""

    child: Delegation
    message: str
    schema: str | None
    asked_in: str | None
    promise: Promise[QuestionOutcome]


class Questions:
    """Keeps the `open` questions by their tokens. `bus` is 0 for a scope that has none."""

    def __init__(self, port: Port, scope: int, bus: int, run: RunCore | None) -> None:
        self._port, self._scope, self._bus, self._run = port, scope, bus, run
        self.open: dict[int, Asked] = {}
        self._relayed: Counter[tuple[str | None, str]] = Counter()

    # Asking

    def ask(self, child: Delegation, message: str, schema: Any) -> Future[QuestionOutcome]:
        """Puts a child's question to its parent. Any thread may call it."""
        try:
            schema_text = _checked(message, schema)
        except ValueError as refusal:
            return resolved(cancelled(str(refusal)))
        call_id = CALL_ID.get()

        def arrive(promise: Promise[QuestionOutcome]) -> None:
            history = child.run.transcript.history if child.run else None
            call = history.open_call(call_id) if history else None
            asked_in = (history.call_key(call_id) or history.code_key) if history else None
            asking = _Asking(child, message, schema_text, asked_in, promise)
            if kept := _take_kept(asking):
                kept.add_done_callback(lambda outcome: promise.resolve(outcome.get()))
            else:
                self._route(asking, by_code=bool(call and call.by))

        return self._port.hand_over(arrive, cancelled(SHUT_DOWN))

    def _route(self, asking: _Asking, by_code: bool) -> None:
        """Code passes on its children's questions in turn, so those wait where another would be refused."""
        child, promise = asking.child, asking.promise
        if promise.done():  # it was withdrawn while it waited
            return
        if child.asked and (by_code or child.asked.lets_next_wait):
            child.note_question(promise, asking.asked_in, lambda: promise.resolve(cancelled(CALL_ENDED)))
            child.asked.promise.add_done_callback(lambda _: self._route(asking, by_code))
        elif child.ending or child.asked:
            promise.resolve(cancelled(AGENT_ENDED if child.ending else ALREADY_ASKING))
        elif child.order and not self._bus:  # its parent has no model, or no way to reach it during a call
            self._relay(asking, child.order)
        else:
            self._post(asking)

    def _relay(self, asking: _Asking, order: Order) -> None:
        child, message, schema, asked_in, promise = asking
        self._relayed[asked_in, message] += 1
        key = asked_in and f"{asked_in} {self._relayed[asked_in, message]}"
        relay = order.relay(child.agent_id, message, _decoded(schema), key)
        task = start_task(relay, self._port.loop, child.context.copy())
        task.add_done_callback(lambda _: promise.resolve(_outcome_or_cancel(task)))
        child.note_question(promise, asked_in, task.cancel)

    def _post(self, asking: _Asking, shown: int = 0) -> Asked:
        child, message, schema, asked_in, promise = asking
        run, now, escape = self._run, world_of(self._port.loop).now(), child.tool != TASK
        may_ask_user = bool(run and run.rounds and run.rounds.may_ask_user)
        token = self._port.new_id()
        question = m.Question(
            token, child.key, child.agent_id, message, schema, now, escape, may_ask_user, shown
        )
        child.show("asking", text=message)
        asked = Asked(question, child, promise, asked_in, recorded=shown > 0, in_view=shown > 0)
        self.open[token] = child.asked = asked
        child.note_question(promise, asked_in, lambda: self._withdraw(asked))
        self._port.send("composer", m.Ask(self._scope, question, self._bus, child.operation))
        if run and run.rounds and run.transcript.history.side_calls:
            run.rounds.hurry()
            run.rounds.wake()  # it may be waiting for the very call whose child this is
        return asked

    def _withdraw(self, asked: Asked) -> None:
        if asked.child.ending is None:  # or the composer sweeps it with the child's end
            asked.lets_next_wait = True
            # It may be on its way to the model, whose answer must not reach the next.
            asked.child.question_seen = asked.child.question_seen or NO_QUESTION
            self._port.send("composer", m.Sweep(self._scope, asked.question.child, CALL_ENDED))

    # After a restart

    def reopen(self, child: Delegation) -> None:
        """Keeps what a resumed child's call or function was answered, since it will ask again from its top.

        An open question is put again at once, as the parent may answer before the child has got that far.
        """
        assert child.earlier and self._run
        if last := child.earlier.asked:
            own = self._run.transcript.of_unsettled(child.earlier)
            at_work = own.history.keys_at_work() if own else set()
            kept = (each for each in (*last.before, last) if each.question.asked_in in at_work)
            child.kept_questions = [self._keep(child, each) for each in kept]
            if not (last.answer or child.asked):
                self._record_outcome(child.agent_id, last.question.token, _WITHDRAWN, None)
        # An answer to one from before must not reach the next.
        child.question_seen = child.asked.question.token if child.asked else NO_QUESTION

    def _keep(self, child: Delegation, recorded: children.Asked) -> KeptQuestion:
        question, answer = recorded.question, recorded.answer
        message, promise = question.whole or question.message, Promise[QuestionOutcome](self._port.loop)
        if answer is None:
            asking = _Asking(child, message, _checked(message, question.schema), question.asked_in, promise)
            self._post(asking, recorded.shown).lets_next_wait = True
        elif answer.action == "accept":
            promise.resolve(QuestionOutcome("accept", _decoded(answer.whole or answer.content)))
        else:
            promise.resolve(QuestionOutcome(answer.action, reason=answer.whole or answer.reason))
        return KeptQuestion(question.asked_in, message, question.schema, promise)

    # What the model has seen

    def carried(self, question: m.Question, call_id: str, child: Delegation | None) -> None:
        if question.token in self.open:
            self.shown(question.token, call_id)
            return
        # It closed while the result was on its way, but the model reads it all the same.
        self._record_question(question, call_id, None, child)
        if child and _goes_on(child):
            self._record_outcome(child.agent_id, str(question.token), _WITHDRAWN, None)

    def listed(self, token: int) -> None:
        """Notes a question that the model has seen in one line, and may answer before its full text."""
        if asked := self.open.get(token):
            self._note_seen(asked, None)

    def shown(self, token: int, call_id: str | None) -> None:
        if asked := self.open.get(token):
            asked.in_view = True
            self._note_seen(asked, call_id)

    def report_ignored(self) -> None:
        for token, asked in self.open.items():
            if asked.in_view:
                asked.in_view = False
                self._port.send("composer", m.Ignored(self._scope, asked.question.child, token))

    def give_up(self) -> None:
        """With no bus, no question reaches a model that has ended its turn. Its asker may hold a slot."""
        for asked in self.open.values():
            self._port.send("composer", m.Sweep(self._scope, asked.question.child, TURN_ENDED))

    def _note_seen(self, asked: Asked, call_id: str | None) -> None:
        asked.child.question_seen = asked.question.token
        if not asked.recorded:
            asked.recorded = True
            self._record_question(asked.question, call_id, asked.asked_in, asked.child)

    def _record_question(
        self, question: m.Question, call_id: str | None, asked_in: str | None, child: Delegation | None
    ) -> None:
        if self._run:
            known = self._run.transcript.history.children.get(question.agent_id)
            earlier = (*known.asked.before, known.asked) if known and known.asked else ()
            at_work = child.run.transcript.history.keys_at_work() if child and child.run else set()
            beside = at_work.intersection(each.question.asked_in for each in earlier) - {asked_in}
            record = SubagentQuestion(
                agent_id=question.agent_id,
                token=str(question.token),
                call_id=call_id,
                message=excerpt(question.message, EXCERPT_LIMIT),
                schema=_decoded(question.schema),
                asked_in=asked_in,
                beside=tuple(sorted(beside)),
                whole=_whole(question.message, asked_in),
            )
            self._run.record(record)

    # Closing

    def meant(self, child: Delegation | None) -> int:
        """Gives the question that an answer is for, so that a repeated answer cannot reach the next one."""
        if child and child.question_seen:
            return child.question_seen
        return child.asked.question.token if child and child.asked else NO_QUESTION

    def resolve(self, end: m.Resolved) -> None:
        if (asked := self.open.pop(end.token, None)) is None:
            return
        asked.child.asked = None
        if end.call_id is not None:
            self._note_seen(asked, None)
        if asked.recorded and (_goes_on(asked.child) or end.call_id is not None):
            self._record_outcome(asked.question.agent_id, str(end.token), end, asked.asked_in)
        if asked.child.ending is None:
            asked.child.show("working")
        asked.promise.resolve(QuestionOutcome(end.action, _decoded(end.content), end.reason))

    def _record_outcome(self, agent_id: str, token: str, end: m.Resolved, asked_in: str | None) -> None:
        if self._run:
            record = SubagentAnswered(
                agent_id=agent_id,
                token=token,
                call_id=end.call_id or "",
                action=end.action,
                content=end.content and excerpt(end.content, EXCERPT_LIMIT),
                reason=end.reason and excerpt(end.reason, EXCERPT_LIMIT),
                whole=_whole(end.content or end.reason, asked_in),
            )
            self._run.record(record)

    def cancel_all(self, reason: str) -> None:
        for token in list(self.open):
            self.resolve(m.Resolved(0, token, "cancel", reason=reason))


def cancelled(reason: str) -> QuestionOutcome:
    return QuestionOutcome("cancel", reason=reason)


def _goes_on(child: Delegation) -> bool:
    """If it does not, the record of its end also closes its question."""
    return not (child.ending or child.cancel_scope.stopped)


def _take_kept(asking: _Asking) -> Future[QuestionOutcome] | None:
    """Finds the outcome of the same question from before a restart. Each is given once."""
    if not (kept := asking.child.kept_questions):
        return None
    wanted = asking.asked_in, asking.message, _decoded(asking.schema)
    for index, each in enumerate(kept):
        if (each.asked_in, each.message, each.schema) == wanted:
            return kept.pop(index).outcome
    return None


def _whole(text: str | None, asked_in: str | None) -> str | None:
    """Gives a text that its excerpt does not hold, if the call that asked can go on after a restart."""
    return text if asked_in and len(text or "") > EXCERPT_LIMIT else None


def _decoded(text: str | None) -> Any:
    return msgspec.json.decode(text) if text else None


def _outcome_or_cancel(relayed: asyncio.Task[QuestionOutcome]) -> QuestionOutcome:
    """Gives a cancel if it was withdrawn, or if the code that passed it on has ended or spent its budget."""
    if relayed.cancelled() or relayed.exception():
        return cancelled("your parent no longer passes this question on")
    return relayed.result()


def _checked(message: object, schema: object) -> str | None:
    """Gives the schema as JSON text. A `ValueError` says why the question cannot be put."""
    if not isinstance(message, str) or not message.strip():
        raise ValueError("the question is blank")
    if schema is None:
        return None
    try:
        text = msgspec.json.encode(schema).decode()
        problem = schema_problem(msgspec.json.decode(text))
    except (TypeError, ValueError, RecursionError) as error:
        problem = str(error)
    if problem:
        raise ValueError(f"the schema is not a valid JSON Schema: {problem}")
    return text
