"""The providers that turn a model's calls into a pool's batches."""

import functools
from collections.abc import Collection, Sequence

from msgspec.structs import replace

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
from retinue.delegation.child import Delegation, Spec
from retinue.delegation.pool import Pool, recorded_verdict
from retinue.protocol import Log, ToolCall, ToolResult, ToolSpec
from retinue.protocol import messages as m
from retinue.protocol.names import TASK, TASK_ANSWER, TASK_STOP, TASK_WAIT
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.calls import current_batch
from retinue.runs.core import RunCore, current_core
from retinue.runs.parts import Order
from retinue.tools.base import Provider, execute_safely
from retinue.transcript.children import Delegated
from retinue.transcript.history import OpenCall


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
    """Its own tools, on top of an inner provider's. A subclass says how a child is built."""

    starting_tool = TASK
    park_hooks: ParkHooks = (None, None)  # not the pool's: a hook may refer to this, which must be free to go

    def __init__(self, pool: Pool, names: Collection[str], inner: Provider | None = None) -> None:
        self.pool, self._names, self._inner = pool, names, inner

    # For a subclass

    async def declarations(self) -> Sequence[ToolSpec]:
        raise NotImplementedError

    def build(self, key: str, spec: Spec) -> Delegation:
        """It raises `BadCall` for an unknown type."""
        raise NotImplementedError

    def knows(self, child: Delegated) -> bool:
        raise NotImplementedError

    def can_resume(self, child: Delegated) -> bool:
        return True

    def answer_format(self, child: Delegated) -> AnswerFormat | None:
        raise NotImplementedError

    def read(self, call: ToolCall, run: RunCore | None) -> Spec | Control:
        if call.name != TASK:
            return read_control(call)
        given = read(call, TaskArguments)
        background = self.pool.uses_bus and run is not None and run.bus is not None
        if self.pool.uses_bus and run and not (background or _order()):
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
        results: dict[int, ToolResult] = {}
        if foreign := {index: call for index, call in enumerate(calls) if call.name not in self._names}:
            results.update(zip(foreign, await self._execute_foreign(list(foreign.values())), strict=True))
        own: dict[int, Delegation | Control] = {}
        for index, call in enumerate(calls):
            if index not in results:
                try:
                    made = self._take(call, run)
                except BadCall as refusal:
                    made = m.Verdict(str(refusal), True)
                if isinstance(made, m.Verdict):
                    results[index] = as_result(run, call.id, made)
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

    def _take(self, call: ToolCall, run: RunCore | None) -> Delegation | Control | m.Verdict:
        asked = self.read(call, run)
        if isinstance(asked, Spec):
            return self.start(run, call.id, asked)
        if run and isinstance(asked, m.Answer) and (known := made_before(run, call.id)) and known.done:
            return answered(asked.agent_id, asked.form == "decline", bool(run.bus))
        return asked

    # The one way to start a child

    def start(self, run: RunCore | None, key: str, spec: Spec) -> Delegation | m.Verdict:
        """The child of the call `key`: a new one, the one that a restart cut short, or its recorded end."""
        if child := spec.earlier or child_of(run, key):
            background = bool(child.order and child.order.background)
            if child.settled and background and child.settled.turn:
                return started(child.agent_id, True)
            if verdict := recorded_verdict(child):
                return verdict
            spec = spec if spec.earlier else self._on_record(child, background)
        order = _order()
        delegation = self.build(key, replace(spec, background=False) if order else spec)
        if order:
            delegation.order, delegation.answer_format = order, order.answer_format
        return delegation

    async def resume(self, children: Sequence[Delegated]) -> None:
        """Starts again the children whose starting call had returned before a restart."""
        run = current_core()
        made = [self.start(run, child.call_id or "", self._on_record(child, True)) for child in children]
        await self.pool.execute(run, [each for each in made if isinstance(each, Delegation)])
        if any(child.asked for child in children):  # on the questions' road, so the broker has them first
            await self.pool.pending_questions()

    def _on_record(self, child: Delegated, background: bool) -> Spec:
        given = child.order
        assert given is not None
        spec = Spec(
            self.starting_tool, given.agent_type, given.prompt or "", given.label, background, child.terms
        )
        return replace(spec, agent_id=child.agent_id, generation=child.generation, earlier=child)


def made_before(run: RunCore | None, call_id: str) -> OpenCall | None:
    """What is on record of a call that is being made again after a restart."""
    return (
        run.transcript.history.open_call(call_id)
        if run and run.rounds and run.rounds.is_replay(call_id)
        else None
    )


def child_of(run: RunCore | None, call_id: str) -> Delegated | None:
    known = made_before(run, call_id)
    return run.transcript.history.children.by_key.get(known.child or "") if run and known else None


def as_result(run: RunCore | None, call_id: str, verdict: m.Verdict) -> ToolResult:
    """The result of a call that is answered without the actors."""
    if run and run.rounds:
        run.rounds.note_answer(call_id, verdict.origin)
    return ToolResult(call_id, verdict.text, verdict.is_error)


def _order() -> Order | None:
    return batch.order if (batch := current_batch()) else None
