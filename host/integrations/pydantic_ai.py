"""A Pydantic AI agent as a child or as a parent."""

import asyncio
from decimal import Decimal
from typing import Any, Self

import msgspec
import pydantic

from retinue.integrations.extras import needs_extra
from retinue.integrations.foreign import Reporter, as_answer, awaits_approval, priced, start_foreign
from retinue.integrations.foreign_calls import execute
from retinue.protocol import Spent, ToolCall, ToolResult
from retinue.protocol.spend import spent_beyond
from retinue.protocol.text import describe
from retinue.runs.budget import Budget
from retinue.runs.core import CURRENT, current_core
from retinue.runs.run import Run
from retinue.system.future import start_task
from retinue.system.handle import core_of
from retinue.tools.base import Provider

with needs_extra("pydantic-ai"):
    import pydantic_ai as ai
    from pydantic_ai.agent import AbstractAgent
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.exceptions import ToolFailed
    from pydantic_ai.models import ModelRequestContext
    from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
    from pydantic_ai.usage import RequestUsage, RunUsage

__all__ = ["ProviderToolset", "start"]

_Context = ai.RunContext[Any]
_ANY_OBJECT: Any = pydantic.TypeAdapter(dict[str, Any]).validator  # the provider checks the rest


def start(
    agent: AbstractAgent[Any, Any], prompt: str, *, budget: Budget | None = None, **options: Any
) -> Run:
    """Start the agent as a run, for a `Child` or as a root. `options` go to `agent.run`."""

    async def send(reporter: Reporter, message: str) -> str:
        capabilities = [*(options.get("capabilities") or ()), _Reporting(reporter)]
        result = await agent.run(message, **{"infer_name": False, **options, "capabilities": capabilities})
        reporter.catch_up(result.usage, _spent(result.usage))
        if isinstance(result.output, ai.DeferredToolRequests) and result.output.approvals:
            raise awaits_approval(call.tool_name for call in result.output.approvals)
        options["message_history"] = result.all_messages()
        return as_answer(result.output)

    return start_foreign(send, prompt, budget)


class _Reporting(AbstractCapability[Any]):
    """Reports an agent's model requests and tool calls as its run's own."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    async def wrap_model_request(
        self, ctx: _Context, *, request_context: ModelRequestContext, handler: Any
    ) -> ai.ModelResponse:
        model = request_context.model
        self._reporter.catch_up(ctx.usage, _spent(ctx.usage))
        self._reporter.request_started(f"{model.system}:{model.model_name}")
        try:
            response: ai.ModelResponse = await handler(request_context)
        except Exception as error:
            self._reporter.request_failed(describe(error))
            raise
        spent = _spent(response.usage)
        if spent.cost is None:
            spent = priced(spent, response.model_name or model.model_name, model.system)
        self._reporter.request_ended(response.text or "", spent)
        return response

    async def wrap_tool_execute(
        self, ctx: _Context, *, call: ai.ToolCallPart, tool_def: ai.ToolDefinition, args: Any, handler: Any
    ) -> Any:
        self._reporter.tool_started(call.tool_call_id, call.tool_name, call.args_as_json_str())
        try:
            output = await handler(args)
        except Exception as error:
            self._reporter.tool_ended(call.tool_call_id, describe(error), is_error=True)
            raise
        self._reporter.tool_ended(call.tool_call_id, output)
        return output


class ProviderToolset(AbstractToolset[Any]):
    """A provider, such as `Subagents`, as a toolset.

    The children belong to the current run. With none, they belong to the agent's own run: they stop
    when it ends, and their spend is added to its usage.
    """

    def __init__(self, provider: Provider, *, id: str | None = None) -> None:
        self._provider, self._id = provider, id
        self._usage: RunUsage | None = None
        self._own_run: Run | None = None
        self._billed: Spent | None = None
        self._gathering: tuple[list[ToolCall], asyncio.Task[list[ToolResult]]] | None = None

    @property
    def id(self) -> str | None:
        return self._id

    async def for_run(self, ctx: _Context) -> Self:
        fresh = type(self)(self._provider, id=self._id)
        fresh._usage = ctx.usage  # noqa: SLF001
        return fresh

    async def __aexit__(self, *_: object) -> None:
        if self._own_run:
            self._own_run.cancel()
            self._bill()

    async def get_tools(self, ctx: _Context) -> dict[str, ToolsetTool[Any]]:
        return {
            spec.name: ToolsetTool(
                toolset=self,
                tool_def=ai.ToolDefinition(
                    name=spec.name, description=spec.description, parameters_json_schema=spec.parameters
                ),
                max_retries=ctx.max_retries,
                args_validator=_ANY_OBJECT,
            )
            for spec in await self._provider.tools_for_llm()
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: _Context, tool: ToolsetTool[Any]
    ) -> str | list[str | ai.BinaryContent]:
        if self._gathering is None:
            calls: list[ToolCall] = []
            self._gathering = calls, start_task(self._execute(calls))
        calls, batch = self._gathering
        place = len(calls)
        calls.append(ToolCall(ctx.tool_call_id or name, name, msgspec.json.encode(tool_args).decode()))
        try:
            result = (await batch)[place]
        finally:
            if self._gathering and self._gathering[1] is batch:  # it was cancelled before it began
                self._gathering = None
        self._bill()
        if result.is_error:
            raise ToolFailed(result.content)
        if not result.attachments:
            return result.content
        files = [ai.BinaryContent(each.data, media_type=each.media_type) for each in result.attachments]
        return [result.content, *files]

    async def _execute(self, calls: list[ToolCall]) -> list[ToolResult]:
        """Runs a turn's calls as one batch, though Pydantic AI starts each as a task."""
        await asyncio.sleep(0)
        self._gathering = None
        if current_core() is None:
            self._own_run = self._own_run or Run.start(_until_cancelled)
            CURRENT.set(core_of(self._own_run))
        run = current_core()
        # Inside one of an agent loop's tools, that call has met the hooks and rules, and has the deadline.
        return await execute(None if run and run.rounds else run, self._provider, calls)

    def _bill(self) -> None:
        total = self._own_run.spent if self._own_run else None
        if total and self._usage is not None and (new := spent_beyond(total, self._billed)):
            self._billed = total
            self._usage.incr(
                RunUsage(
                    input_tokens=new.input_tokens or 0,
                    output_tokens=new.output_tokens or 0,
                    cache_read_tokens=new.cache_read_tokens or 0,
                    cache_write_tokens=new.cache_write_tokens or 0,
                    cost=None if new.cost is None else Decimal(str(new.cost)),
                )
            )


async def _until_cancelled() -> None:
    await asyncio.Event().wait()


def _spent(usage: RequestUsage | RunUsage) -> Spent:
    return Spent(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens or None,
        cache_write_tokens=usage.cache_write_tokens or None,
        cost=None if usage.cost is None else float(usage.cost),
    )
