"""What a tool provider is, and how its calls are run."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from retinue.protocol import ToolCall, ToolResult, ToolSpec
from retinue.protocol.text import describe
from retinue.runs.calls import current_batch
from retinue.system.faults import is_fault
from retinue.system.future import start_task
from retinue.system.world import current_world

T = TypeVar("T")


class Provider(Protocol):
    """Declares tools and runs calls to them.

    One that keeps standing permissions also has `grants`, a mutable set of tool names.
    """

    async def tools_for_llm(self) -> Sequence[ToolSpec]: ...

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> Sequence[ToolResult]:
        """Gives one result for each call, in call order."""


async def names_of(provider: Provider | None) -> list[str]:
    return [] if provider is None else [tool.name for tool in await provider.tools_for_llm()]


def expanded(provider: Provider | None, call: ToolCall) -> ToolCall:
    """Gives the call as hooks and rules must see it, if the provider lets a model write it more briefly."""
    expand = getattr(provider, "expand", None)
    return expand(call) if expand else call


async def execute_safely(provider: Provider, calls: Sequence[ToolCall]) -> list[ToolResult]:
    """Gives one result for each call, in call order, whatever the provider does."""
    try:
        given = await provider.execute_tool_calls(calls)
        results = [each for each in given if isinstance(each, ToolResult) and isinstance(each.content, str)]
        if [result.call_id for result in results] == [call.id for call in calls]:
            return results
        by_id = {result.call_id: result for result in results}
    except BaseException as error:
        if not is_fault(error):
            raise
        return [ToolResult(call.id, f"The tool failed: {describe(error)}", True) for call in calls]
    missing = "The tool gave no usable result, so its outcome is unknown."
    return [by_id.get(call.id) or ToolResult(call.id, missing, True) for call in calls]


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a tool's name is among `patterns`, each a name or a `prefix*`."""
    return any(name.startswith(p[:-1]) if p.endswith("*") else name == p for p in patterns)


async def together(jobs: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Gives the jobs' results in order. Nothing is raised, not even a cancel, until every job has ended."""
    if len(jobs) == 1:
        return [await jobs[0]]
    results: list[T] = []
    for outcome in await asyncio.gather(*map(start_task, jobs), return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results


async def each_call(execute: Callable[[ToolCall], Awaitable[T]], calls: Sequence[ToolCall]) -> list[T]:
    """Runs calls `together`. Their results are stored at one moment, so each one's times are noted."""
    batch, now = current_batch(), current_world().now

    async def timed(call: ToolCall) -> T:
        began, result = now(), await execute(call)
        if batch:
            batch.ran[call.id] = round(began, 6), round(now(), 6)
        return result

    return await together([timed(call) for call in calls])
