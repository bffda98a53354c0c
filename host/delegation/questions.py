"""The host side of a scope's questions: their futures, their records, and what the model has seen."""

from dataclasses import dataclass

import msgspec

from retinue.delegation.child import Delegation
from retinue.protocol import QuestionOutcome
from retinue.protocol import messages as m
from retinue.protocol.records import EXCERPT_LIMIT, SubagentAnswered, SubagentQuestion
from retinue.protocol.text import excerpt
from retinue.runs.run import Run
from retinue.runtime.future import Promise


@dataclass(slots=True)
class Asked:
    question: m.Question
    child: Delegation
    promise: Promise[QuestionOutcome]
    recorded: bool = False
    in_view: bool = False  # shown to the model since it last ended its turn


class Questions:
    def __init__(self, run: Run | None) -> None:
        self._run = run
        self.open: dict[int, Asked] = {}
        self.last_seen: dict[str, int] = {}

    def add(self, question: m.Question, child: Delegation, promise: Promise[QuestionOutcome]) -> None:
        self.open[question.token] = Asked(question, child, promise)
        child.show("asking", text=question.message)

    def shown(self, token: int, call_id: str | None) -> None:
        if asked := self.open.get(token):
            asked.in_view = True
            self.last_seen[asked.question.agent_id] = token
            self._record_question(asked, call_id)

    def take_ignored(self) -> list[m.Question]:
        ignored = [asked for asked in self.open.values() if asked.in_view]
        for asked in ignored:
            asked.in_view = False
        return [asked.question for asked in ignored]

    def resolve(self, resolved: m.Resolved) -> None:
        asked = self.open.pop(resolved.token, None)
        if asked is None:
            return
        if resolved.call_id is not None and self._run:
            self._record_question(asked, None)
            record = SubagentAnswered(
                agent_id=asked.question.agent_id,
                token=str(resolved.token),
                call_id=resolved.call_id,
                action=resolved.action,
                content=resolved.content and excerpt(resolved.content, EXCERPT_LIMIT),
                reason=resolved.reason and excerpt(resolved.reason, EXCERPT_LIMIT),
            )
            self._run._record(record)
        if asked.child.ending is None and not any(other.child is asked.child for other in self.open.values()):
            asked.child.show("working")
        content = msgspec.json.decode(resolved.content) if resolved.content else None
        asked.promise.resolve(QuestionOutcome(resolved.action, content, resolved.reason))

    def cancel_all(self, reason: str) -> None:
        for token in list(self.open):
            self.resolve(m.Resolved(0, token, "cancel", reason=reason))

    def _record_question(self, asked: Asked, call_id: str | None) -> None:
        if self._run and not asked.recorded:
            asked.recorded = True
            question = asked.question
            record = SubagentQuestion(
                agent_id=question.agent_id,
                token=str(question.token),
                call_id=call_id,
                message=excerpt(question.message, EXCERPT_LIMIT),
                schema=msgspec.json.decode(question.schema) if question.schema else None,
            )
            self._run._record(record)
