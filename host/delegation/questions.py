"""The host side of a scope's questions: their futures, their records, and what the model has seen."""

import asyncio
from dataclasses import dataclass
from typing import Literal

import msgspec

from retinue.delegation.child import Delegation
from retinue.protocol import QuestionOutcome
from retinue.protocol import messages as m
from retinue.protocol.records import EXCERPT_LIMIT, SubagentAnswered, SubagentQuestion
from retinue.protocol.schemas import schema_problem
from retinue.protocol.text import excerpt
from retinue.runs.core import RunCore
from retinue.system.future import Future, Promise

NO_QUESTION = -1


@dataclass(slots=True)
class Asked:
    question: m.Question
    child: Delegation
    promise: Promise[QuestionOutcome]
    asked_in: str | None
    recorded: bool = False
    in_view: bool = False  # shown to the model since it last ended its turn


class Questions:
    def __init__(self, run: RunCore | None) -> None:
        self._run = run
        self.open: dict[int, Asked] = {}
        self._by_agent: dict[str, list[m.Question]] = {}
        self._last_seen: dict[str, int] = {}
        self._from_before: dict[str, Future[QuestionOutcome]] = {}  # by the key of the call that asks

    def add(
        self, question: m.Question, child: Delegation, promise: Promise[QuestionOutcome], asked_in: str | None
    ) -> None:
        if self.of(child.agent_id) is None:  # a second is going to be refused
            child.show("asking", text=question.message)
        self.open[question.token] = Asked(
            question, child, promise, asked_in, bool(question.shown), bool(question.shown)
        )
        self._by_agent.setdefault(child.agent_id, []).append(question)

    def keep_for(self, asked_in: str, outcome: Future[QuestionOutcome]) -> None:
        """After a restart a child makes its call again, and must find the question that it had put."""
        self._from_before[asked_in] = outcome

    def kept_for(self, asked_in: str | None) -> Future[QuestionOutcome] | None:
        return self._from_before.pop(asked_in or "", None)

    def forget(self, agent_id: str) -> None:
        self._last_seen.pop(agent_id, None)

    def of(self, agent_id: str) -> m.Question | None:
        return self._by_agent[agent_id][0] if agent_id in self._by_agent else None

    def meant(self, agent_id: str) -> int:
        """The question that an answer given now is for. A repeated answer must not reach the next one."""
        question = self.of(agent_id)
        return self._last_seen.get(agent_id) or (question.token if question else NO_QUESTION)

    def carried(self, question: m.Question, call_id: str) -> None:
        if question.token in self.open:
            self.shown(question.token, call_id)
        else:  # it closed while the result was on its way, but the model reads it all the same
            self._record_question(question, call_id, None)

    def listed(self, token: int) -> None:
        """The model may answer on the strength of one line, before the question's turn has come."""
        if asked := self.open.get(token):
            self._note_seen(asked, None)

    def shown(self, token: int, call_id: str | None) -> None:
        if asked := self.open.get(token):
            asked.in_view = True
            self._note_seen(asked, call_id)

    def take_ignored(self) -> list[m.Question]:
        ignored = [asked for asked in self.open.values() if asked.in_view]
        for asked in ignored:
            asked.in_view = False
        return [asked.question for asked in ignored]

    def resolve(self, resolved: m.Resolved) -> None:
        asked = self.open.pop(resolved.token, None)
        if asked is None:
            return
        agent_id = asked.question.agent_id
        was_on_show = self.of(agent_id) is asked.question
        self._by_agent[agent_id].remove(asked.question)
        if not self._by_agent[agent_id]:
            del self._by_agent[agent_id]
        if resolved.call_id is not None:
            self._note_seen(asked, None)
        if resolved.call_id is not None and self._run:
            record = SubagentAnswered(
                agent_id=agent_id,
                token=str(resolved.token),
                call_id=resolved.call_id,
                action=resolved.action,
                content=resolved.content and excerpt(resolved.content, EXCERPT_LIMIT),
                reason=resolved.reason and excerpt(resolved.reason, EXCERPT_LIMIT),
                whole=resolved.content
                if asked.asked_in and len(resolved.content or "") > EXCERPT_LIMIT
                else None,
            )
            self._run.record(record)
        if was_on_show and asked.child.ending is None:
            following = self.of(agent_id)
            asked.child.show(
                "asking" if following else "working", text=following.message if following else None
            )
        content = msgspec.json.decode(resolved.content) if resolved.content else None
        asked.promise.resolve(QuestionOutcome(resolved.action, content, resolved.reason))

    def cancel_all(self, reason: str) -> None:
        for token in list(self.open):
            self.resolve(m.Resolved(0, token, "cancel", reason=reason))

    def _note_seen(self, asked: Asked, call_id: str | None) -> None:
        self._last_seen[asked.question.agent_id] = asked.question.token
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
                schema=msgspec.json.decode(question.schema) if question.schema else None,
                asked_in=asked_in,
            )
            self._run.record(record)


def outcome_of(answer: SubagentAnswered) -> QuestionOutcome:
    content = answer.whole or answer.content
    action: Literal["accept", "decline"] = "decline" if answer.action == "decline" else "accept"
    return QuestionOutcome(action, msgspec.json.decode(content) if content else None, answer.reason)


def outcome_or_cancel(relayed: Future[QuestionOutcome]) -> QuestionOutcome:
    """Passing a question on ends with the code that does it, or with its budget."""
    try:
        return relayed.get()
    except (Exception, asyncio.CancelledError):
        return cancelled("your parent is stopping")


def cancelled(reason: str) -> QuestionOutcome:
    return QuestionOutcome("cancel", reason=reason)


def check_question(message: object, schema: object) -> str | None:
    """The schema as JSON text. A `ValueError` says why the question cannot be put."""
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
