"""What a parent's process does for a remote child: turns, reservations, questions, hooks and prompts."""

import asyncio
import contextvars
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec

from retinue.integrations.ray.policies import SharedPolicy
from retinue.protocol import QuestionOutcome, RunResult, Spent
from retinue.protocol.text import describe
from retinue.runs.core import CURRENT, RunCore
from retinue.runs.ending import stand_in
from retinue.runs.hooks import call_hook
from retinue.runs.link import Link
from retinue.runs.run import run_of
from retinue.system.future import Future, start_task
from retinue.tools.approvals import Answer, PermissionRequest

_TICKET = contextvars.ContextVar[int]("retinue_ray_ticket")  # of the request that a task serves
_Question = tuple[str, bytes | None]


class Who(NamedTuple):
    """A run on the worker. With no `parent` it is the child itself, and otherwise a descendant."""

    run_id: str
    agent_id: str
    agent_type: str
    label: str | None
    call_id: str
    spent: Spent | None
    parent: "Who | None"


def who(run: RunCore | None) -> Who:
    assert run is not None and run.link is not None
    link, above = run.link, who(run.parent) if run.parent and run.parent.link else None
    return Who(
        run.stream.run_id, link.agent_id, link.agent_type, link.label, link.call_id, run.ledger.spent, above
    )


class Services:
    """Each request has a task, in the application's context. `reply` takes a ticket, a value and a fault."""

    def __init__(
        self, run: RunCore, policies: Sequence[SharedPolicy], reply: Callable[[int, Any, str | None], None]
    ) -> None:
        self._run, self._policies, self._reply = run, policies, reply
        self._context = contextvars.copy_context()
        self._undo: dict[int, Callable[[], object]] = {}  # by ticket: ends its task, or frees what it holds
        self._descendants: dict[str, RunCore] = {}  # by run id
        self._questions: dict[int, tuple[_Question, Future[QuestionOutcome]]] = {}
        self._asked_before: dict[_Question, Future[QuestionOutcome]] = {}

    def serve(self, ticket: int, service: str, arguments: tuple[Any, ...]) -> None:
        async def work() -> None:
            _TICKET.set(ticket)
            try:
                self._reply(ticket, await getattr(self, service)(*arguments), None)
            except Exception as error:
                self._reply(ticket, None, describe(error))
            if self._undo.get(ticket) is cancel:
                del self._undo[ticket]

        cancel = self._undo[ticket] = start_task(work(), self._run.loop, self._context.copy()).cancel

    def release(self, ticket: int) -> None:
        if undo := self._undo.pop(ticket, None):
            undo()

    def release_all(self) -> None:
        """Frees all that the child held. An open question stays, for a resumed child that repeats it."""
        self._asked_before |= self._questions.values()
        self._questions.clear()
        for ticket in list(self._undo):
            self.release(ticket)

    # What a worker may request. The first two give a ticket, and hold what they took until its release.

    async def take_turn(self) -> int:
        if gate := self._run.gate:
            await gate.enter(self._run.shared)
            self._undo[_TICKET.get()] = gate.leave
        return _TICKET.get()

    async def reserve(self, index: int, size: int) -> int:
        cap = self._run.ledger.caps()[index]
        self._undo[_TICKET.get()] = partial(cap.release, await cap.reserve(size))
        return _TICKET.get()

    async def ask_parent(self, message: str, schema: bytes | None) -> QuestionOutcome:
        if (asked := self._asked_before.pop((message, schema), None)) is None:
            asked = run_of(self._run).ask_parent(message, msgspec.json.decode(schema) if schema else None)
        self._questions[_TICKET.get()] = (message, schema), asked
        try:
            return await asked
        finally:
            if self._questions.pop(_TICKET.get(), None) and not asked.done() and self._run.link:
                self._run.link.withdraw_questions()

    async def call_hook(self, index: int, name: str, subject: Who, arguments: list[Any]) -> Any:
        """`index` says which of the parent's `Hooks`. A hook about a child is given the run `subject`."""
        CURRENT.set(run := self._find(subject))
        if name == "child_started":
            arguments = [run_of(run)]
        elif name == "child_ended":
            if run.link and run.link.greeting:
                await asyncio.wait([run.link.greeting])
            arguments = [run_of(run), with_output(run, *arguments)]
        return await call_hook(self._run.hooks[index], name, *arguments)

    async def grants(self, index: int) -> set[str]:
        return await self._policies[index].grants()

    async def permit(self, index: int, asker: Who, request: PermissionRequest) -> Answer:
        CURRENT.set(self._find(asker))
        return await self._policies[index].permit(request)

    def _find(self, who: Who) -> RunCore:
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
    """Decodes a typed answer. It travels as text, since the other process may not know its class."""
    form = run.link.answer_format if run.link else None
    return msgspec.structs.replace(result, output=form.check(result).output) if form else result
