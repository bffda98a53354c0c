"""The host side of a scope's questions: their futures, their records, and what the model has seen."""

import asyncio
import functools
from collections import Counter
from typing import Any, NamedTuple

import msgspec

from retinue.actors.wording import AGENT_ENDED, ALREADY_ASKING
from retinue.delegation.child import Asked, Delegation
from retinue.protocol import QuestionOutcome
from retinue.protocol import messages as m
from retinue.protocol.names import TASK
from retinue.protocol.records import EXCERPT_LIMIT, SubagentAnswered, SubagentQuestion
from retinue.protocol.schemas import schema_problem
from retinue.protocol.text import excerpt
from retinue.runs.calls import CALL_ID
from retinue.runs.core import RunCore
from retinue.system.future import Future, Promise, resolved, spawn
from retinue.system.port import Port
from retinue.system.world import world_of
from retinue.transcript import children
from retinue.transcript.run_state import OpenCall

SHUT_DOWN = "the system has shut down"
NO_QUESTION = -1


class _Kept(NamedTuple):
    """This is a question from before a restart, with the outcome that it has had or will have."""

    message: str
    schema: Any
    outcome: Future[QuestionOutcome]


class Questions:
    """Keeps the `open` questions by their tokens. `bus` is 0 for a scope that has none."""

    def __init__(self, port: Port, scope: int, bus: int, run: RunCore | None) -> None:
        self._port, self._scope, self._bus, self._run = port, scope, bus, run
        self.open: dict[int, Asked] = {}
        self._from_before: dict[str | None, list[_Kept]] = {}  # by asker, until that asks them again
        self._relayed: Counter[tuple[str | None, str]] = Counter()

    # Asking

    def ask(self, child: Delegation, message: str, schema: Any) -> Future[QuestionOutcome]:
        """Puts a child's question to its parent. Any thread may call it."""
        try:
            schema_text = _checked(message, schema)
        except ValueError as refusal:
            return resolved(cancelled(str(refusal)))
        call_id = CALL_ID.get()

        def post(promise: Promise[QuestionOutcome], waited_in: OpenCall | None = None) -> None:
            history = child.run.transcript.history if child.run else None
            call = history.open_call(call_id) if history else None
            asked_in = (history.call_key(call_id) or history.code_key) if history else None
            if waited_in and not call:
                promise.resolve(cancelled("the call that asked has ended"))
            elif kept := self._take_kept(asked_in, message, _decoded(schema_text)):
                kept.add_done_callback(lambda outcome: promise.resolve(outcome.get()))
            elif child.asked and ((call and call.by) or self._is_kept(child.asked)):
                # Code passes on its children's questions in turn, and one from before a restart is first.
                child.asked.promise.add_done_callback(lambda _: post(promise, call))
            elif child.ending or child.asked:
                promise.resolve(cancelled(AGENT_ENDED if child.ending else ALREADY_ASKING))
            elif child.order and not self._bus:
                # Its parent has no model, or no way to reach it during a call.
                self._relayed[asked_in, message] += 1
                key = asked_in and f"{asked_in} {self._relayed[asked_in, message]}"
                relay = functools.partial(child.order.relay, child.agent_id, message, schema, key)
                relayed = child.context.copy().run(spawn, self._port.loop, relay)
                relayed.add_done_callback(lambda _: promise.resolve(_outcome_or_cancel(relayed)))
            else:
                self._post(child, message, schema_text, promise, asked_in)

        return self._port.hand_over(post, cancelled(SHUT_DOWN))

    def reopen(self, child: Delegation) -> None:
        """Keeps what a resumed child's call or function was answered, since it will ask again from its top.

        An open question is put again at once, as the parent may answer before the child has got that far.
        """
        assert child.earlier and self._run
        if (last := child.earlier.asked) is None:
            return
        key, own = last.question.asked_in, self._run.transcript.of_unsettled(child.earlier)
        if key and own and key in (own.history.code_key, *(call.key for call in own.history.open_calls())):
            self._from_before[key] = [self._keep(child, each) for each in (*last.before, last)]
        if child.asked is None:  # so that an answer to the last one cannot reach the next
            child.question_seen = NO_QUESTION

    def _keep(self, child: Delegation, recorded: children.Asked) -> _Kept:
        question, answer = recorded.question, recorded.answer
        message, promise = question.whole or question.message, Promise[QuestionOutcome](self._port.loop)
        if answer is None:
            schema = _checked(message, question.schema)
            self._post(child, message, schema, promise, question.asked_in, recorded.shown)
        elif answer.action == "decline":
            promise.resolve(QuestionOutcome("decline", reason=answer.whole or answer.reason))
        else:
            promise.resolve(QuestionOutcome("accept", _decoded(answer.whole or answer.content)))
        return _Kept(message, question.schema, promise)

    def _take_kept(self, asked_in: str | None, message: str, schema: Any) -> Future[QuestionOutcome] | None:
        kept = self._from_before.get(asked_in, [])
        same = (index for index, each in enumerate(kept) if (each.message, each.schema) == (message, schema))
        return None if (index := next(same, None)) is None else kept.pop(index).outcome

    def _is_kept(self, asked: Asked) -> bool:
        return any(each.outcome is asked.promise for each in self._from_before.get(asked.asked_in, ()))

    def _post(
        self,
        child: Delegation,
        message: str,
        schema: str | None,
        promise: Promise[QuestionOutcome],
        asked_in: str | None,
        shown: int = 0,
    ) -> None:
        run, now, escape = self._run, world_of(self._port.loop).now(), child.tool != TASK
        may_ask_user = bool(run and run.rounds and run.rounds.may_ask_user)
        token = self._port.new_id()
        question = m.Question(
            token, child.key, child.agent_id, message, schema, now, escape, may_ask_user, shown
        )
        child.show("asking", text=message)
        self.open[token] = child.asked = Asked(question, child, promise, asked_in, shown > 0, shown > 0)
        self._port.send("composer", m.Ask(self._scope, question, self._bus, child.operation))
        if run and run.rounds and run.transcript.history.side_calls:
            run.rounds.hurry()

    # What the model has seen

    def carried(self, question: m.Question, call_id: str) -> None:
        if question.token in self.open:
            self.shown(question.token, call_id)
        else:  # it closed while the result was on its way, but the model reads it all the same
            self._record_question(question, call_id, None)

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
                self._port.send("broker", m.Ignored(self._scope, asked.question.child, token))

    def _note_seen(self, asked: Asked, call_id: str | None) -> None:
        asked.child.question_seen = asked.question.token
        if not asked.recorded:
            asked.recorded = True
            self._record_question(asked.question, call_id, asked.asked_in)

    def _record_question(self, question: m.Question, call_id: str | None, asked_in: str | None) -> None:
        if self._run:
            record = SubagentQuestion(
                agent_id=question.agent_id,
                token=str(question.token),
                call_id=call_id,
                message=excerpt(question.message, EXCERPT_LIMIT),
                schema=_decoded(question.schema),
                asked_in=asked_in,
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
        if end.call_id is not None and self._run:
            record = SubagentAnswered(
                agent_id=asked.question.agent_id,
                token=str(end.token),
                call_id=end.call_id,
                action=end.action,
                content=end.content and excerpt(end.content, EXCERPT_LIMIT),
                reason=end.reason and excerpt(end.reason, EXCERPT_LIMIT),
                whole=_whole(end.content or end.reason, asked.asked_in),
            )
            self._run.record(record)
        if asked.child.ending is None:
            asked.child.show("working")
        asked.promise.resolve(QuestionOutcome(end.action, _decoded(end.content), end.reason))

    def cancel_all(self, reason: str) -> None:
        for token in list(self.open):
            self.resolve(m.Resolved(0, token, "cancel", reason=reason))


def cancelled(reason: str) -> QuestionOutcome:
    return QuestionOutcome("cancel", reason=reason)


def _whole(text: str | None, asked_in: str | None) -> str | None:
    """Gives a text that its excerpt does not hold, if the call that asked can go on after a restart."""
    return text if asked_in and len(text or "") > EXCERPT_LIMIT else None


def _decoded(text: str | None) -> Any:
    return msgspec.json.decode(text) if text else None


def _outcome_or_cancel(relayed: Future[QuestionOutcome]) -> QuestionOutcome:
    """Gives a cancel if the code that passed the question on has ended, or its budget has."""
    try:
        return relayed.get()
    except (Exception, asyncio.CancelledError):
        return cancelled("your parent is stopping")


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
