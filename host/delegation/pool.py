"""A pool: the slots and ids that any number of runs share. Both dialects delegate through one."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec

from retinue.actors.wording import AGENT_ENDED, AGENT_UNKNOWN
from retinue.delegation import wording
from retinue.delegation.arguments import Control
from retinue.delegation.batch import ParkHooks
from retinue.delegation.child import Delegation
from retinue.delegation.scope import Scope
from retinue.protocol import LiveAgent, PendingQuestion, QuestionOutcome, ToolResult
from retinue.protocol import messages as m
from retinue.protocol.schemas import schema_problem
from retinue.runs.context import no_deadline
from retinue.runs.run import Run
from retinue.system.future import Future, Promise, on_loop, resolved
from retinue.system.system import System
from retinue.system.world import world_of


class Pool:
    def __init__(
        self,
        system: System,
        *,
        uses_bus: bool,
        max_live: int = 4,
        max_identical_spawns: int = 3,
        identical_spawn_scope: Literal["run", "composer"] = "run",
        cancel_grace: float = 30,
        drain_grace: float = 30,
        has_park_hooks: bool = False,
    ) -> None:
        for name, limit in (("max_live", max_live), ("max_identical_spawns", max_identical_spawns)):
            if not isinstance(limit, int) or limit < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {limit!r}")
        for name, grace in (("cancel_grace", cancel_grace), ("drain_grace", drain_grace)):
            if not grace > 0:
                raise ValueError(f"{name} must be positive, not {grace!r}")
        if identical_spawn_scope not in ("run", "composer"):
            raise ValueError(
                f'identical_spawn_scope must be "run" or "composer", not {identical_spawn_scope!r}'
            )
        self.system, self.port, self.uses_bus = system, system._port, uses_bus
        self.rules = m.PoolRules(
            self.port.new_id(),
            max_live,
            max_identical_spawns,
            identical_spawn_scope == "composer",
            cancel_grace,
            drain_grace,
            has_park_hooks,
        )
        self.scopes: dict[Run | None, Scope] = {}
        self.by_id: dict[str, Delegation] = {}  # the newest generation of each agent that has not drained
        self.stopped_below = 0  # children with a lower key were cancelled, even if they have yet to hear it

    async def execute(
        self, run: Run | None, calls: Sequence[Delegation | Control], hooks: ParkHooks = (None, None)
    ) -> list[ToolResult]:
        """One batch. Cancelling the awaiter abandons it."""
        loop = self.port.loop
        refusal = None
        if self.system._closing:
            refusal = wording.SHUTTING_DOWN
        elif run and run._loop is not loop:
            refusal = wording.WRONG_LOOP
        elif not on_loop(loop):
            return await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(self.execute(run, calls, hooks), loop)
            )
        elif run and run._stopping:
            refusal = wording.RUN_OVER
        if refusal:
            for call in calls:
                if isinstance(call, Delegation):
                    call.forgotten()
            return [ToolResult(call.call_id, refusal, True) for call in calls]
        self.port.revive()
        scope = self.scopes.get(run) or self.scopes.setdefault(run, Scope(self, run))
        with no_deadline():
            verdicts = await scope.submit(calls, hooks)
        return [ToolResult(call.call_id, v.text, v.is_error) for call, v in zip(calls, verdicts, strict=True)]

    def post_question(self, asker: str | Delegation, message: str, schema: Any) -> Future[QuestionOutcome]:
        if not isinstance(message, str) or not message.strip():
            return resolved(_cancel("the question is blank"))
        schema_text = None
        if schema is not None:
            try:
                schema_text = msgspec.json.encode(schema).decode()
                problem = schema_problem(msgspec.json.decode(schema_text))
            except (TypeError, ValueError, RecursionError) as error:
                problem = str(error)
            if problem:
                return resolved(_cancel(f"the schema is not a valid JSON Schema: {problem}"))

        def post(promise: Promise[QuestionOutcome]) -> None:
            child = asker if isinstance(asker, Delegation) else self.by_id.get(str(asker))
            if child is None or child.ending:
                promise.resolve(_cancel(AGENT_ENDED if child else AGENT_UNKNOWN))
                return
            now = world_of(self.port.loop).now()
            question = m.Question(
                self.port.new_id(), child.key, child.agent_id, message, schema_text, now, child.tool != "task"
            )
            child.scope.questions.add(question, child, promise)
            child.scope.send(m.Ask(child.scope.id, question))

        return self.port.hand_over(post, _cancel("the system has shut down"))

    def cancel_children(self) -> Future[int]:
        known = tuple(child.key for child in list(self.by_id.values()))
        self.stopped_below = self.port.new_id()
        return self.port.request("composer", lambda ticket: m.StopPool(self.rules.id, ticket, known), 0)

    def agents(self, convert: Callable[[tuple[LiveAgent, ...]], Any]) -> Future[Any]:
        return self.port.request(
            "supervisor", lambda ticket: m.ListAgents(self.rules.id, ticket), (), convert
        )

    def pending_questions(self) -> Future[list[PendingQuestion]]:
        return self.port.request(
            "supervisor", lambda ticket: m.ListQuestions(self.rules.id, ticket), (), list
        )

    def close(self) -> None:
        if outside_any_run := self.scopes.get(None):
            outside_any_run.close()
        self.port.forget("composer", m.ClosePool(self.rules.id))


def _cancel(reason: str) -> QuestionOutcome:
    return QuestionOutcome("cancel", reason=reason)
