"""What ties a child's run to its parent."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any, Generic, TypeVar

from retinue.protocol import QuestionOutcome
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.cancel_scope import CancelScope
from retinue.system.future import Future

R = TypeVar("R")  # a run's core


class Link(Generic[R]):
    """The first run that is made while a link is current takes it, and so is attached before its first step.

    `hooks` watch the child, and with `reviewed` have seen its end. `greeting` is the `child_started` hook at
    work.
    """

    __slots__ = (
        "_questions", "agent_id", "agent_type", "answer_format", "call_id", "cancel_scope", "greeting",
        "hooks", "label", "parent", "reviewed", "run", "used",
    )  # fmt: skip

    def __init__(
        self,
        parent: R | None,
        agent_type: str,
        label: str | None,
        call_id: str,
        answer_format: AnswerFormat | None = None,
    ) -> None:
        self.parent, self.agent_type, self.label, self.call_id = parent, agent_type, label, call_id
        self.answer_format = answer_format
        self.cancel_scope = CancelScope()
        self.agent_id = ""
        self.run: R | None = None
        self.used = self.reviewed = False
        self.hooks: tuple[Any, ...] = ()
        self.greeting: asyncio.Future[Any] | None = None
        self._questions: dict[object, tuple[str | None, Callable[[], object]]] = {}

    def ask(self, message: str, schema: dict[str, Any] | None = None) -> Future[QuestionOutcome]:
        raise NotImplementedError

    def note_question(
        self, outcome: Future[Any] | asyncio.Future[Any], call_key: str | None, withdraw: Callable[[], object]
    ) -> None:
        """Notes which call has asked a question, and how to withdraw it while it has no outcome."""
        self._questions[outcome] = call_key, withdraw
        outcome.add_done_callback(lambda _: self._questions.pop(outcome, None))

    def withdraw_questions(self, call_keys: Collection[str] | None = None) -> None:
        """Withdraws the questions of calls that have ended, or else all, as nobody would hear the answer."""
        for key, withdraw in list(self._questions.values()):
            if call_keys is None or key in call_keys:
                withdraw()
