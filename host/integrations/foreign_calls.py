"""Tool calls that another party's loop makes, in one of our runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from retinue.protocol import ToolCall, ToolResult
from retinue.runs import hooks
from retinue.runs.calls import BATCH, CALL_ID, CallBatch
from retinue.runs.core import RunCore
from retinue.tools.base import Provider, execute_safely, expanded
from retinue.tools.policy import denied_by_hook


@contextmanager
def calling(run: RunCore) -> Iterator[None]:
    """A run that is started in here is billed to `run`, and is stopped if this does not return."""
    batch, returned = CallBatch(run), False
    token = BATCH.set(batch)
    try:
        yield
        returned = True
    finally:
        batch.end(returned)
        BATCH.reset(token)


async def execute(run: RunCore | None, provider: Provider, calls: Sequence[ToolCall]) -> list[ToolResult]:
    """Runs calls between the run's hooks, and under its tree's rules. It needs a task of its own."""
    calls = [expanded(provider, call) for call in calls]
    if run is None:
        return await execute_safely(provider, calls)
    if guard := run.shared.guard:
        provider = guard(provider)
    with calling(run):
        rulings = [await _clear(run, call) for call in calls]
        cleared = [each for each in rulings if isinstance(each, ToolCall)]
        CALL_ID.set(cleared[0].id if len(cleared) == 1 else None)
        results = iter(await execute_safely(provider, cleared) if cleared else ())
        return [
            await _review(run, each, next(results)) if isinstance(each, ToolCall) else each
            for each in rulings
        ]


async def _clear(run: RunCore, call: ToolCall) -> ToolCall | ToolResult:
    CALL_ID.set(call.id)
    ruling = await hooks.before_tool(run, call)
    if isinstance(ruling, hooks.Deny):
        return ToolResult(call.id, denied_by_hook(call, ruling), True)
    return ruling


async def _review(run: RunCore, call: ToolCall, result: ToolResult) -> ToolResult:
    CALL_ID.set(call.id)
    return await hooks.after_tool(run, call, result)
