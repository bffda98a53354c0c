"""A pool: the slots and ids that any number of runs share. Both dialects delegate through one."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Literal

from retinue.actors.wording import AGENT_UNKNOWN
from retinue.delegation import wording
from retinue.delegation.arguments import Control
from retinue.delegation.batch import ParkHooks
from retinue.delegation.child import Delegation
from retinue.delegation.questions import cancelled, check_question
from retinue.delegation.run_children import Directory, RunChildren
from retinue.protocol import LiveAgent, PendingQuestion, QuestionOutcome, ToolResult
from retinue.protocol import messages as m
from retinue.runs.context import no_deadline, resting
from retinue.runs.core import RunCore
from retinue.system.core import SystemCore
from retinue.system.future import Future, Promise, on_loop, resolved
from retinue.transcript.children import Delegated


class Pool:
    def __init__(
        self,
        system: SystemCore,
        *,
        uses_bus: bool,
        max_live: int = 4,
        max_identical_spawns: int = 3,
        identical_spawn_scope: Literal["run", "composer"] = "run",
        cancel_grace: float = 30,
        drain_grace: float = 30,
        has_park_hooks: bool = False,
        unanswered: Literal["cancel", "wait"] = "cancel",
        queues: bool = True,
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
        if unanswered not in ("cancel", "wait"):
            raise ValueError(f'unanswered must be "cancel" or "wait", not {unanswered!r}')
        self.system, self.port, self.uses_bus = system, system.port, uses_bus
        self.rules = m.PoolRules(
            self.port.new_id(),
            max_live,
            max_identical_spawns,
            identical_spawn_scope == "composer",
            cancel_grace,
            drain_grace,
            has_park_hooks,
            queues,
        )
        self.directory = Directory(system, self.rules, uses_bus, unanswered == "wait")

    async def execute(
        self, run: RunCore | None, calls: Sequence[Delegation | Control], hooks: ParkHooks = (None, None)
    ) -> list[ToolResult]:
        """One batch. Cancelling the awaiter abandons it."""
        loop = self.port.loop
        if not (self.system.closing or on_loop(loop) or (run and run.loop is not loop)):
            return await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(self.execute(run, calls, hooks), loop)
            )
        if run and run.loop is loop:
            calls = [
                await self._with_record(run, call) if isinstance(call, m.Wait) else call for call in calls
            ]
        refusals = [self._refusal(run, call) for call in calls]
        verdicts: Sequence[m.Verdict] = ()
        if passed := [call for call, refusal in zip(calls, refusals, strict=True) if refusal is None]:
            with no_deadline(), resting():
                verdicts = await self._scope_of(run).submit(passed, hooks)
        given = iter(verdicts)
        each = (next(given) if refusal is None else m.Verdict(refusal, True) for refusal in refusals)
        return [ToolResult(call.call_id, v.text, v.is_error) for call, v in zip(calls, each, strict=True)]

    def _scope_of(self, run: RunCore | None) -> RunChildren:
        return self.directory.of_run.get(run) or RunChildren(self.directory, run)

    def _refusal(self, run: RunCore | None, call: Delegation | Control) -> str | None:
        refusal = None
        if self.system.closing:
            refusal = wording.SHUTTING_DOWN
        elif run and run.loop is not self.port.loop:
            refusal = wording.WRONG_LOOP
        elif run and run.cancel_scope.stopped:
            refusal = wording.RUN_OVER
        elif run and isinstance(call, Delegation) and call.is_new_agent:
            refusal = self._scope_of(run).quota.take(run, call)
        if refusal and isinstance(call, Delegation):
            call.forgotten()
        return refusal

    async def _with_record(self, run: RunCore, wait: m.Wait) -> m.Wait:
        child = await run.transcript.find_child(wait.agent_id)
        return m.Wait(wait.call_id, wait.agent_id, recorded_verdict(child) if child else None)

    def find(self, agent_id: str) -> tuple[RunChildren, Delegation] | None:
        return self.directory.of_agent.get(agent_id)

    def post_question(self, agent_id: str, message: str, schema: Any) -> Future[QuestionOutcome]:
        try:
            check_question(message, schema)
        except ValueError as refusal:
            return resolved(cancelled(str(refusal)))

        def post(promise: Promise[QuestionOutcome]) -> None:
            if found := self.find(str(agent_id)):
                found[1].ask(message, schema).add_done_callback(
                    lambda outcome: promise.resolve(outcome.get())
                )
            else:
                promise.resolve(cancelled(AGENT_UNKNOWN))

        return self.port.hand_over(post, cancelled("the system has shut down"))

    def cancel_children(self) -> Future[int]:
        known = tuple(child.key for _, child in list(self.directory.of_agent.values()))
        for scope in list(self.directory.of_run.values()):
            for child in list(scope.children.values()):
                child.cancel_scope.stop()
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
        if outside_any_run := self.directory.of_run.get(None):
            outside_any_run.close()
        self.port.send("composer", m.ClosePool(self.rules.id))


def recorded_verdict(child: Delegated) -> m.Verdict | None:
    report = child.settled
    return m.Verdict(report.result, report.outcome != "completed", child.origin_of_result) if report else None
