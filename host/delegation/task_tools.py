"""The providers that turn a model's calls into a pool's batches."""

from collections.abc import Mapping, Sequence

from retinue.delegation import wording
from retinue.delegation.arguments import (
    BadCall,
    Control,
    optional_text,
    read_control,
    read_object,
    required_text,
)
from retinue.delegation.batch import ParkHooks
from retinue.delegation.child import Delegation
from retinue.delegation.pool import Pool
from retinue.protocol import Log, ToolCall, ToolResult, ToolSpec
from retinue.runs.context import current_run
from retinue.runs.run import Run
from retinue.tools.base import Provider, execute_safely


class PoolTools:
    """Its own tools, on top of an inner provider's."""

    _names: tuple[str, ...]
    _hooks: ParkHooks = (None, None)  # not the pool's: a hook may refer to this, which must be free to go

    def __init__(self, pool: Pool, declarations: Sequence[ToolSpec], inner: Provider | None) -> None:
        self._pool, self._inner = pool, inner
        self._declarations = declarations
        if inner is not None and hasattr(inner, "grants"):
            self.grants = inner.grants

    async def tools_for_llm(self) -> list[ToolSpec]:
        inner = await self._inner.tools_for_llm() if self._inner else ()
        return [*(tool for tool in inner if tool.name not in self._names), *self._declarations]

    async def execute_tool_calls(
        self, calls: Sequence[ToolCall], *, run: Run | None = None
    ) -> list[ToolResult]:
        """`run` is the parent, by default the current run."""
        run = run or current_run()
        results: dict[int, ToolResult] = {}
        if foreign := {index: call for index, call in enumerate(calls) if call.name not in self._names}:
            results.update(zip(foreign, await self._execute_foreign(list(foreign.values())), strict=True))
        own: dict[int, Delegation | Control] = {}
        for index, call in enumerate(calls):
            if index not in results:
                try:
                    own[index] = self._read(call, run)
                except BadCall as refusal:
                    results[index] = ToolResult(call.id, str(refusal), True)
        if own:
            results.update(
                zip(own, await self._pool.execute(run, list(own.values()), self._hooks), strict=True)
            )
        return [results[index] for index in range(len(calls))]

    async def _execute_foreign(self, calls: list[ToolCall]) -> list[ToolResult]:
        if self._inner:
            return await execute_safely(self._inner, calls)
        return [ToolResult(call.id, wording.unknown_tool(call.name), True) for call in calls]

    def _read(self, call: ToolCall, run: Run | None) -> Delegation | Control:
        return read_control(call)


class ControlTools(PoolTools):
    """For a dialect that starts its children with a tool of its own."""

    _names = ("task_answer", "task_wait", "task_stop")

    def __init__(self, pool: Pool, background: bool) -> None:
        super().__init__(
            pool, (wording.answer_tool(), wording.wait_tool(background), wording.stop_tool()), None
        )


class TaskTools(PoolTools):
    """The `task` dialect. A subclass says what a `task` call starts."""

    _names = ("task", "task_answer", "task_wait")

    def __init__(
        self, pool: Pool, descriptions: Mapping[str, str], background: bool, inner: Provider | None
    ) -> None:
        task = wording.task_tool(descriptions, background)
        super().__init__(pool, (task, wording.answer_tool(), wording.wait_tool(background)), inner)
        self._descriptions, self._background = descriptions, background

    def _delegation(
        self, call_id: str, name: str, prompt: str, label: str | None, background: bool
    ) -> Delegation:
        raise NotImplementedError

    def _read(self, call: ToolCall, run: Run | None) -> Delegation | Control:
        if call.name != "task":
            return read_control(call)
        arguments = read_object(call, ("agent-type", "prompt", "label"))
        name = arguments.get("agent-type")
        if not isinstance(name, str) or name not in self._descriptions:
            raise BadCall(wording.unknown_type("" if name is None else str(name), self._descriptions))
        prompt, label = required_text(call, arguments, "prompt"), optional_text(call, arguments, "label")
        background = self._background and run is not None and run._bus is not None
        if self._background and run and not background:
            run.emit(Log("error", wording.NO_BUS))
        return self._delegation(call.id, name, prompt, label, background)
