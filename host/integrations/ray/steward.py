"""What a parent's process does at a remote child's call: turns, reservations, questions, hooks, prompts."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from retinue.integrations.ray import wire
from retinue.integrations.ray.oversight import Authority
from retinue.protocol import QuestionOutcome, RunResult
from retinue.protocol.text import describe
from retinue.runs.core import CURRENT, RunCore
from retinue.runs.ending import stand_in
from retinue.runs.hooks import call_hook
from retinue.runs.link import Link
from retinue.runs.run import run_of
from retinue.system.future import Future


class Steward:
    """Each call has a task, in the application's context. `reply` takes a ticket, a value and a fault."""

    def __init__(
        self, run: RunCore, authorities: Sequence[Authority], reply: Callable[[int, Any, str | None], None]
    ) -> None:
        self._run, self._authorities, self._reply = run, authorities, reply
        self._context = contextvars.copy_context()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._descendants: dict[str, RunCore] = {}  # by run id
        self._questions: dict[int, tuple[wire.Question, Future[QuestionOutcome]]] = {}
        self._asked_before: dict[wire.Question, Future[QuestionOutcome]] = {}

    def serve(self, call: wire.Call) -> None:
        self._tasks[call.ticket] = self._run.loop.create_task(self._serve(call), context=self._context.copy())

    def release(self, ticket: int) -> None:
        if task := self._tasks.pop(ticket, None):
            task.cancel()

    def release_all(self) -> None:
        """An open question stays with the parent's model, for a resumed child that repeats it."""
        self._asked_before |= self._questions.values()
        self._questions.clear()
        for ticket in list(self._tasks):
            self.release(ticket)

    async def _serve(self, call: wire.Call) -> None:
        with contextlib.ExitStack() as held:
            try:
                self._reply(call.ticket, await self._grant(call, held), None)
            except Exception as error:
                self._reply(call.ticket, None, describe(error))
            if isinstance(call.wish, wire.Turn | wire.Reserve):
                await self._run.loop.create_future()  # until its release
        self._tasks.pop(call.ticket, None)

    async def _grant(self, call: wire.Call, held: contextlib.ExitStack) -> Any:
        run = self._run
        match wish := call.wish:
            case wire.Turn() if run.gate:
                await run.gate.enter(run.shared)
                held.callback(run.gate.leave)
            case wire.Reserve():
                cap = run.ledger.caps()[wish.cap]
                held.callback(cap.release, await cap.reserve(wish.size))
            case wire.Question():
                return await self._ask(call.ticket, wish)
            case wire.Hook():
                return await self._call_hook(wish)
            case wire.Grants():
                return await self._authorities[wish.policy].grants()
            case wire.Permit():
                CURRENT.set(self._find(wish.who))
                return await self._authorities[wish.policy].permit(wish.request)
        return None

    async def _ask(self, ticket: int, question: wire.Question) -> QuestionOutcome:
        if (asked := self._asked_before.pop(question, None)) is None:
            schema = None if question.schema is None else msgspec.json.decode(question.schema)
            asked = run_of(self._run).ask_parent(question.message, schema)
        self._questions[ticket] = question, asked
        outcome = await asked
        del self._questions[ticket]
        return outcome

    async def _call_hook(self, wish: wire.Hook) -> Any:
        run, arguments = self._find(wish.who), wish.arguments
        CURRENT.set(run)
        if wish.name == "child_started":
            arguments = (run_of(run),)
        elif wish.name == "child_ended":
            if run.link and run.link.greeting:
                await asyncio.wait([run.link.greeting])
            arguments = (run_of(run), with_output(run, *arguments))
        return await call_hook(self._run.hooks[wish.index], wish.name, *arguments)

    def _find(self, who: wire.Who) -> RunCore:
        if who.parent is None:
            return self._run
        if (run := self._descendants.get(who.run_id)) is None:
            link = Link(self._find(who.parent), who.agent_type, who.label, who.call_id)
            link.agent_id = who.agent_id
            run = self._descendants[who.run_id] = stand_in(link)
            run.stream.run_id = who.run_id
        run.ledger.spent = who.spent
        return run


def with_output(run: RunCore, result: RunResult) -> RunResult:
    """A typed answer travels as its text."""
    form = run.link.answer_format if run.link else None
    return msgspec.structs.replace(result, output=form.check(result).output) if form else result
