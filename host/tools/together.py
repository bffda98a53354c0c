"""Work done side by side."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from retinue.protocol import ToolCall
from retinue.runs.calls import current_batch
from retinue.system.world import current_world

T = TypeVar("T")


async def together(jobs: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """The results in order. Nothing is raised, not even a cancel, until every job has ended."""
    if len(jobs) == 1:
        return [await jobs[0]]
    results: list[T] = []
    for outcome in await asyncio.gather(*jobs, return_exceptions=True):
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
