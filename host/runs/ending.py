"""The road of a child's answer: check its type, hooks, record. Every way of ending takes it."""

import asyncio

from retinue.protocol import RunResult
from retinue.runs import hooks
from retinue.runs.core import CURRENT, RunCore
from retinue.runs.link import Link

MAX_SENT_BACK = 3


async def review_answer(run: RunCore, result: RunResult, times_sent_back: int) -> RunResult | hooks.Deny:
    """Shows the hooks the answer of a child that can go on working. A `Deny` sends it back to work."""
    link = run.link
    if not (link and link.hooks):
        return result
    if link.greeting:
        await asyncio.wait([link.greeting])
    ruling = await hooks.child_ended(link.hooks, run, result, may_go_on=times_sent_back < MAX_SENT_BACK)
    link.reviewed = not isinstance(ruling, hooks.Deny)
    return ruling


async def review(
    link: Link[RunCore], result: RunResult, after: "asyncio.Future[None] | None" = None
) -> RunResult:
    """Shows the hooks the end of a child that cannot be sent back to work. It needs a task of its own."""
    child = link.run or stand_in(link)
    CURRENT.set(child)
    if after:
        await asyncio.wait([after])
    reviewed = await hooks.child_ended(link.hooks, child, result)
    assert isinstance(reviewed, RunResult)
    return reviewed


def stand_in(link: Link[RunCore]) -> RunCore:
    """Gives the hooks a run to see, where the child's was never made or belongs to another process."""
    run = RunCore.stand_in(shared=link.parent.shared if link.parent else None)
    run.link, run.parent = link, link.parent
    return run
