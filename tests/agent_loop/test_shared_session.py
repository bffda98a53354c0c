"""A program that makes a new loop for each turn, on one session."""

import asyncio

import pytest

from retinue import AgentLoop, Child, Session

from support.harness import Model, forever, subagents, task, virtual_time
from support.restarts import standstill


@pytest.mark.guarantee("life.settle-once")
@pytest.mark.parametrize("drain_grace", [30, 1])
@virtual_time
async def test_a_new_loop_leaves_the_children_of_the_last_loops_cancelled_run_to_that_run(
    system, drain_grace
):
    async def slow_to_stop(request):
        try:
            await forever()
        finally:
            await asyncio.sleep(5)

    provider = subagents(system, lambda spec: Child(AgentLoop([Model(slow_to_stop)]).run(spec.prompt)))
    with Session() as session:
        first = AgentLoop([Model(task("job"))], provider=provider, session=session).run("go")
        await standstill()
        first.cancel()
        await first.result
        second = AgentLoop([Model()], provider=provider, session=session, drain_grace=drain_grace)
        assert (await second.run("Something else.").result).outcome == "completed"
        await first.drained
        ends = [each.payload["outcome"] for each in session.records() if each.type == "subagent-settled"]
    assert ends == ["cancelled"]


@pytest.mark.guarantee("transcript.format")
@virtual_time
async def test_a_second_loop_is_refused_while_the_first_still_runs(system):
    with Session() as session:
        first = AgentLoop([Model(forever)], session=session).run("go")
        await standstill()
        with pytest.raises(RuntimeError, match="another loop is still running on this session"):
            AgentLoop([Model()], session=session).run("Me too.")
        first.cancel()
        await first.drained
        assert [each.content for each in session.messages()] == ["go"]
