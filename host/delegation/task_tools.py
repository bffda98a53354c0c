"""The providers that turn a model's calls into a pool's batches."""

import functools
from collections.abc import Collection, Sequence

from retinue.actors.wording import answered, started
from retinue.delegation import wording
from retinue.delegation.arguments import (
    AgentIdArguments,
    AnswerArguments,
    BadCall,
    Control,
    TaskArguments,
    declare,
    read,
    read_control,
    unless_blank,
)
from retinue.delegation.batch import ParkHooks
from retinue.delegation.child import Delegation
from retinue.delegation.pool import Pool, recorded_verdict
from retinue.protocol import Log, ToolCall, ToolResult, ToolSpec
from retinue.protocol import messages as m
from retinue.protocol.names import TASK, TASK_ANSWER, TASK_STOP, TASK_WAIT
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.core import RunCore, current_core
from retinue.tools.base import Provider, execute_safely
from retinue.transcript.children import Delegated


@functools.cache
def control_tools(background: bool) -> tuple[ToolSpec, ToolSpec, ToolSpec]:
    return (
        declare(TASK_ANSWER, wording.ANSWER, AnswerArguments),
        declare(TASK_WAIT, wording.wait(background), AgentIdArguments),
        declare(TASK_STOP, wording.STOP, AgentIdArguments),
    )


def task_tools(names: list[str] | None, listing: str, background: bool) -> tuple[ToolSpec, ...]:
    """Without `names`, of which there would be too many, the type is free text."""
    types = {"description": wording.who_does_it(listing)} | ({"enum": names} if names else {})
    task = declare(TASK, wording.task(background), TaskArguments, {"agent-type": types})
    return (task, *control_tools(background)[:2])


class PoolTools:
    """Its own tools, on top of an inner provider's. A subclass says what they start and resume."""

    park_hooks: ParkHooks = (None, None)  # not the pool's: a hook may refer to this, which must be free to go

    def __init__(self, pool: Pool, names: Collection[str], inner: Provider | None = None) -> None:
        self.pool, self._names, self._inner = pool, names, inner

    # For a subclass

    async def declarations(self) -> Sequence[ToolSpec]:
        raise NotImplementedError

    def start(self, call_id: str, name: str, prompt: str, label: str | None, background: bool) -> Delegation:
        """For a `task` call. It raises `BadCall` for an unknown type."""
        raise NotImplementedError

    def again(self, child: Delegated) -> Delegation:
        raise NotImplementedError

    def knows(self, child: Delegated) -> bool:
        raise NotImplementedError

    def can_resume(self, child: Delegated) -> bool:
        return True

    def answer_format(self, child: Delegated) -> AnswerFormat | None:
        raise NotImplementedError

    def read(self, call: ToolCall, run: RunCore | None) -> Delegation | Control:
        if call.name != TASK:
            return read_control(call)
        given = read(call, TaskArguments)
        background = self.pool.uses_bus and run is not None and run.bus is not None
        delegation = self.start(
            call.id, given.agent_type, given.prompt, unless_blank(given.label), background
        )
        if self.pool.uses_bus and run and not background:
            run.publish(Log("error", wording.NO_BUS))
        return delegation

    # As a provider

    async def tools_for_llm(self) -> list[ToolSpec]:
        # This call is the one thing that reaches here through any stack of providers.
        if (run := current_core()) and run.rounds:
            run.rounds.offer(self)
        inner = await self._inner.tools_for_llm() if self._inner else ()
        return [*(tool for tool in inner if tool.name not in self._names), *await self.declarations()]

    async def execute_tool_calls(
        self, calls: Sequence[ToolCall], run: RunCore | None = None
    ) -> list[ToolResult]:
        run = run or current_core()
        results: dict[int, ToolResult] = {}
        if foreign := {index: call for index, call in enumerate(calls) if call.name not in self._names}:
            results.update(zip(foreign, await self._execute_foreign(list(foreign.values())), strict=True))
        own: dict[int, Delegation | Control] = {}
        for index, call in enumerate(calls):
            if index not in results:
                try:
                    made = self.replay(call, run) or self.read(call, run)
                except BadCall as refusal:
                    made = ToolResult(call.id, str(refusal), True)
                if isinstance(made, ToolResult):
                    results[index] = made
                else:
                    own[index] = made
        if own:
            results.update(
                zip(own, await self.pool.execute(run, list(own.values()), self.park_hooks), strict=True)
            )
        return [results[index] for index in range(len(calls))]

    async def _execute_foreign(self, calls: list[ToolCall]) -> list[ToolResult]:
        if self._inner:
            return await execute_safely(self._inner, calls)
        return [ToolResult(call.id, wording.unknown_tool(call.name), True) for call in calls]

    # After a restart

    def replay(self, call: ToolCall, run: RunCore | None) -> Delegation | ToolResult | None:
        """A call that is made again takes up what it had done."""
        if not (run and run.rounds and run.rounds.is_replay(call.id)):
            return None
        history = run.transcript.history
        known = history.open_call(call.id)
        assert known is not None
        if known.done and call.name == TASK_ANSWER and isinstance(answer := read_control(call), m.Answer):
            return replayed(run, call.id, answered(answer.agent_id, answer.form == "decline", bool(run.bus)))
        if (child := history.children.by_key.get(known.child or "")) is None:
            return None
        if (verdict := recorded_verdict(child)) is None:
            return self._resumed(child, bool(child.order and child.order.background))
        if child.order and child.order.background and child.settled and child.settled.turn:
            verdict = started(child.agent_id, True)
        return replayed(run, call.id, verdict)

    async def resume(self, children: Sequence[Delegated]) -> None:
        """Those whose starting call has returned already."""
        await self.pool.execute(current_core(), [self._resumed(child, True) for child in children])
        if any(child.asked for child in children):  # on the questions' road, so the broker has them first
            await self.pool.pending_questions()

    def _resumed(self, child: Delegated, background: bool) -> Delegation:
        delegation = self.again(child)
        delegation.agent_id, delegation.generation = child.agent_id, child.generation
        delegation.earlier, delegation.background = child, background
        return delegation


def replayed(run: RunCore | None, call_id: str, verdict: m.Verdict) -> ToolResult:
    """The result of a call that had its effect before a restart."""
    if run and run.rounds:
        run.rounds.note_answer(call_id, verdict.origin)
    return ToolResult(call_id, verdict.text, verdict.is_error)
