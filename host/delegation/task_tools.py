"""The providers that turn a model's calls into a pool's batches."""

import asyncio
import functools
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from retinue.actors.wording import answered, started
from retinue.delegation import wording
from retinue.delegation.arguments import (
    AgentIdArguments,
    AnswerArguments,
    BadCall,
    TaskArguments,
    declare,
    read,
    read_control,
    unless_blank,
)
from retinue.delegation.batch import ParkHooks
from retinue.delegation.child import Delegation
from retinue.delegation.pool import Pool
from retinue.delegation.report import Spec
from retinue.delegation.run_children import RunChildren
from retinue.protocol import Log, ToolCall, ToolResult, ToolSpec
from retinue.protocol import messages as m
from retinue.protocol.names import TASK, TASK_ANSWER, TASK_STOP, TASK_WAIT
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.calls import current_order
from retinue.runs.context import no_deadline, resting
from retinue.runs.core import RunCore, current_core
from retinue.system.future import on_loop
from retinue.tools.base import Provider, execute_safely
from retinue.transcript.children import Delegated
from retinue.transcript.run_state import OpenCall

Step = Delegation | m.Control | ToolResult  # what a call comes to: something for the actors, or its result


@functools.cache
def control_tools(background: bool) -> tuple[ToolSpec, ToolSpec, ToolSpec]:
    return (
        declare(TASK_ANSWER, wording.ANSWER, AnswerArguments),
        declare(TASK_WAIT, wording.wait(background), AgentIdArguments),
        declare(TASK_STOP, wording.STOP, AgentIdArguments),
    )


def task_tools(names: list[str] | None, listing: str, background: bool) -> tuple[ToolSpec, ...]:
    """Declares `task` and its companions. Without `names`, as when there are too many, any type is taken."""
    types = {"description": wording.who_does_it(listing)} | ({"enum": names} if names else {})
    task = declare(TASK, wording.task(background), TaskArguments, {"agent-type": types})
    return (task, *control_tools(background)[:2])


class PoolTools:
    """Adds the tools for delegating to an inner provider's. A subclass says how a child is built."""

    starting_tool = TASK
    park_hooks: ParkHooks = (None, None)  # not the pool's: a hook may refer to this, which must be free to go

    def __init__(self, pool: Pool, names: Collection[str], inner: Provider | None = None) -> None:
        self.pool, self._names, self._inner = pool, names, inner

    # For a subclass

    async def declarations(self) -> Sequence[ToolSpec]:
        raise NotImplementedError

    def build(self, key: str, spec: Spec) -> Delegation:
        """Builds the child of a call, or raises `BadCall` for an unknown type."""
        raise NotImplementedError

    def knows(self, child: Delegated) -> bool:
        raise NotImplementedError

    def can_resume(self, child: Delegated) -> bool:
        return True

    def answer_format(self, child: Delegated) -> AnswerFormat | None:
        raise NotImplementedError

    def footer(self, child: Delegated) -> str:
        """Gives what follows an answer that is taken from the child's transcript after a restart."""
        return ""

    def read(self, call: ToolCall, run: RunCore | None) -> Spec | m.Control:
        if call.name != TASK:
            return read_control(call)
        given = read(call, TaskArguments)
        background = self.pool.rules.uses_bus and run is not None and run.bus is not None
        if self.pool.rules.uses_bus and run and not (background or current_order()):
            run.publish(Log("error", wording.NO_BUS))
        return Spec(TASK, given.agent_type, given.prompt, unless_blank(given.label), background)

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
        foreign = [call for call in calls if call.name not in self._names]
        if foreign and self._inner:
            results = iter(await execute_safely(self._inner, foreign))
        else:
            results = (ToolResult(call.id, wording.unknown_tool(call.name), True) for call in foreign)
        return await self.execute(
            run, [self._take(call, run) if call.name in self._names else next(results) for call in calls]
        )

    def _take(self, call: ToolCall, run: RunCore | None) -> Step:
        try:
            asked = self.read(call, run)
            if isinstance(asked, Spec):
                return self.start(run, call.id, asked)
        except BadCall as refusal:
            return as_result(run, call.id, m.Verdict(str(refusal), True))
        if run and isinstance(asked, m.Answer) and (known := made_before(run, call.id)) and known.done:
            return as_result(run, call.id, answered(asked.agent_id, asked.form == "decline", bool(run.bus)))
        return asked

    async def execute(self, run: RunCore | None, steps: Sequence[Step]) -> list[ToolResult]:
        """Sends the actors one batch. Cancelling the awaiter abandons it."""
        verdicts: Sequence[m.Verdict] = ()
        if not all(isinstance(step, ToolResult) for step in steps):
            loop = self.pool.port.loop
            if not (self.pool.system.closing or on_loop(loop) or (run and run.loop is not loop)):
                return await asyncio.wrap_future(
                    asyncio.run_coroutine_threadsafe(self.execute(run, steps), loop)
                )
            if run and run.loop is loop:
                steps = [
                    await _with_record(run, step) if isinstance(step, m.Control) else step for step in steps
                ]
            refusal = self._refusal(run)
            steps = [self._checked(run, step, refusal) for step in steps]
            if passed := [step for step in steps if not isinstance(step, ToolResult)]:
                with no_deadline(), resting():
                    verdicts = await RunChildren.of(self.pool, run).submit(passed, self.park_hooks)
        given = iter(verdicts)
        return [
            step if isinstance(step, ToolResult) else _result(step.call_id, next(given)) for step in steps
        ]

    def _refusal(self, run: RunCore | None) -> str | None:
        if self.pool.system.closing:
            return wording.SHUTTING_DOWN
        if run and run.loop is not self.pool.port.loop:
            return wording.WRONG_LOOP
        return wording.RUN_OVER if run and run.cancel_scope.stopped else None

    def _checked(self, run: RunCore | None, step: Step, refusal: str | None) -> Step:
        if isinstance(step, Delegation):
            if run and step.is_new_agent and not refusal:
                refusal = RunChildren.of(self.pool, run).quota.take(run, step)
            if refusal:
                step.forgotten()
        return (
            step if not refusal or isinstance(step, ToolResult) else ToolResult(step.call_id, refusal, True)
        )

    # The one way to start a child

    def start(self, run: RunCore | None, key: str, spec: Spec) -> Delegation | ToolResult:
        """Gives the child of the call `key`: a new one, one that a restart cut short, or its end."""
        if child := spec.earlier or child_of(run, key):
            background = bool(child.order and child.order.background)
            if child.settled and background and child.settled.turn:
                return as_result(run, key, started(child.agent_id, True))
            if verdict := _recorded_verdict(child):
                return as_result(run, key, verdict)
            spec = spec if spec.earlier else self._on_record(child, background)
        order = current_order()
        delegation = self.build(key, replace(spec, background=False) if order else spec)
        if order:
            delegation.order, delegation.answer_format = order, order.answer_format
        return delegation

    async def resume(self, children: Sequence[Delegated]) -> None:
        """Starts again the children whose starting call had returned before a restart."""
        run = current_core()
        await self.execute(
            run, [self.start(run, child.call_id or "", self._on_record(child, True)) for child in children]
        )

    def _on_record(self, child: Delegated, background: bool) -> Spec:
        given = child.order
        assert given is not None
        spec = Spec(
            self.starting_tool, given.agent_type, given.prompt or "", given.label, background, child.terms
        )
        return replace(spec, agent_id=child.agent_id, generation=child.generation, earlier=child)


def made_before(run: RunCore | None, call_id: str) -> OpenCall | None:
    """Gives what is on record of a call that is being made again after a restart."""
    return (
        run.transcript.history.open_call(call_id)
        if run and run.rounds and run.rounds.is_replay(call_id)
        else None
    )


def child_of(run: RunCore | None, call_id: str) -> Delegated | None:
    known = made_before(run, call_id)
    return run.transcript.history.children.by_key.get(known.child or "") if run and known else None


def is_paused(run: RunCore, child: Delegated) -> bool:
    """Whether a restart cut the child short, and the code that started it has yet to come back to it."""
    return child.by_code and not (child.settled or any(scope.child(child.agent_id) for scope in run.scopes))


def as_result(run: RunCore | None, call_id: str, verdict: m.Verdict) -> ToolResult:
    """Makes the result of a call that is answered without the actors."""
    if run and run.rounds:
        run.rounds.note_answer(call_id, verdict.origin)
    return _result(call_id, verdict)


def _result(call_id: str, verdict: m.Verdict) -> ToolResult:
    return ToolResult(call_id, verdict.text, verdict.is_error)


def _recorded_verdict(child: Delegated) -> m.Verdict | None:
    end = child.settled
    return m.Verdict(end.result, end.outcome != "completed", child.origin_of_result) if end else None


async def _with_record(run: RunCore, call: m.Control) -> m.Control | ToolResult:
    child = await run.transcript.find_child(call.agent_id)
    if child and is_paused(run, child):
        return as_result(run, call.call_id, m.Verdict(wording.not_yet_resumed(call.agent_id), True))
    return replace(call, recorded=_recorded_verdict(child)) if child else call
