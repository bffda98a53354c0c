"""What a tool provider is."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Protocol

from retinue.protocol import ToolCall, ToolResult, ToolSpec
from retinue.protocol.text import describe


class Provider(Protocol):
    """Declares tools and runs calls to them.

    One that keeps standing permissions also has `grants`, a mutable set of tool names.
    """

    async def tools_for_llm(self) -> Sequence[ToolSpec]: ...

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> Sequence[ToolResult]:
        """One result for each call, in call order."""


async def names_of(provider: Provider | None) -> list[str]:
    return [] if provider is None else [tool.name for tool in await provider.tools_for_llm()]


async def execute_safely(provider: Provider, calls: Sequence[ToolCall]) -> list[ToolResult]:
    """One result for each call, in call order, whatever the provider does."""
    try:
        given = await provider.execute_tool_calls(calls)
        results = [each for each in given if isinstance(each, ToolResult) and isinstance(each.content, str)]
        if [result.call_id for result in results] == [call.id for call in calls]:
            return results
        by_id = {result.call_id: result for result in results}
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        return [ToolResult(call.id, f"The tool failed: {describe(error)}", True) for call in calls]
    missing = "The tool gave no usable result, so its outcome is unknown."
    return [by_id.get(call.id) or ToolResult(call.id, missing, True) for call in calls]


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a tool's name is among `patterns`, each a name or a `prefix*`."""
    return any(name.startswith(p[:-1]) if p.endswith("*") else name == p for p in patterns)
