"""A server's question: which call caused it, and who answers it."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from msgspec.structs import replace

from retinue.mcp_client import wording
from retinue.protocol import QuestionOutcome
from retinue.protocol.value import Value
from retinue.runs.context import call_back, current_run, waiting
from retinue.system.future import start_task


class Elicitation(Value, frozen=True):
    """A form that an MCP server wants filled in. The agent is absent for a root run, or if it is unknown."""

    server: str
    message: str
    schema: dict[str, Any]
    agent_id: str | None = None
    agent_type: str | None = None


OnElicit = Callable[[Elicitation], QuestionOutcome | Awaitable[QuestionOutcome]]


class Call:
    """A tool call in flight. Its deadline is for the server's silence, so it stops during a question."""

    def __init__(self, deadline: asyncio.Timeout, seconds: float, turn: asyncio.Lock | None) -> None:
        self.run = current_run()
        self.context = contextvars.copy_context()
        self.ended: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.questions = 0
        self._deadline, self._seconds, self._turn = deadline, seconds, turn
        self._has_turn = False

    def restart_deadline(self) -> None:
        if not self.ended.done() and not self._deadline.expired():
            due = asyncio.get_running_loop().time() + self._seconds
            self._deadline.reschedule(None if self.questions else due)

    async def take_turn(self) -> None:
        if self._turn and not self._has_turn and not self.questions:
            await self._turn.acquire()
            self._has_turn = True
            if self.ended.done():
                self._leave_turn()
        self.restart_deadline()

    def end(self) -> None:
        self.ended.set_result(None)
        self._leave_turn()

    @contextmanager
    def asking(self) -> Iterator[None]:
        """Frees the server for others during a question, since the parent might need it for the answer."""
        wait = waiting()
        self.context.run(wait.__enter__)
        self.questions += 1
        self.restart_deadline()
        self._leave_turn()
        try:
            yield
        finally:
            self.questions -= 1
            self.context.run(wait.__exit__, None, None, None)

    def _leave_turn(self) -> None:
        if self._turn and self._has_turn:
            self._has_turn = False
            self._turn.release()


class Answerer:
    def __init__(self, on_elicit: OnElicit | None, ask_parent: bool) -> None:
        if on_elicit is not None and not callable(on_elicit):
            raise TypeError(f"on_elicit must be a function, not {on_elicit!r}")
        self.on_elicit, self.ask_parent = on_elicit, ask_parent
        self._person = asyncio.Lock()

    async def answer(self, question: Elicitation, suspects: Sequence[Call]) -> QuestionOutcome:
        """Gets an answer. The question is withdrawn once all calls that may have caused it have ended."""
        one_run = len({call.run for call in suspects}) == 1
        context = suspects[0].context.copy() if one_run else contextvars.Context()
        try:
            with ExitStack() as stack:
                for call in suspects:
                    stack.enter_context(call.asking())
                asking = start_task(self._ask(question), context=context)
                stack.callback(asking.cancel)
                for call in suspects:
                    await asyncio.wait([asking, call.ended], return_when=asyncio.FIRST_COMPLETED)
                return await asking if asking.done() or not suspects else QuestionOutcome("cancel")
        finally:
            for call in suspects:
                if not call.ended.done():
                    await call.take_turn()

    async def _ask(self, question: Elicitation) -> QuestionOutcome:
        run = current_run()
        if self.ask_parent and run and run.agent_id:
            message = wording.question_for_parent(question.server, question.message)
            return await run.ask_parent(message, question.schema)
        if (ask := self.on_elicit) is None:
            return QuestionOutcome("cancel")
        if run:
            question = replace(question, agent_id=run.agent_id, agent_type=run.agent_type)
        async with self._person:
            outcome = await call_back(ask, question)
        if not isinstance(outcome, QuestionOutcome):
            raise TypeError(f"on_elicit must return a QuestionOutcome, not {type(outcome).__name__}")
        return outcome
