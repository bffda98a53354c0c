"""A `Host` queues the children that it has no slot for, and caps how many a run's models may start."""

import asyncio
import itertools

import pytest

from retinue import Budget, current_run
from retinue.testing import Scripted

from support.harness import events_of, everywhere, of_type, start, subagents, task, virtual_time
from support.projects import Cast, Pause, send, stop
from support.restarts import Lives, every_way
from support.tenants import service, worker

guarantee = pytest.mark.guarantee


class Crowd(Scripted):
    """An agent at depth `n` starts `widths[n]` children in one turn. `peak` is the most requests at once."""

    def __init__(self, *widths, **more):
        super().__init__(self._turn)
        self._widths, self._more = widths, more
        self.working = self.peak = 0
        self.begun = []

    async def _turn(self, request):
        name = request.messages[1].content
        is_first = request.messages[-1] is request.messages[1]
        self.begun += [name] if is_first else []
        self.working += 1
        self.peak = max(self.peak, self.working)
        try:
            await asyncio.sleep(1)
        finally:
            self.working -= 1
        if is_first and (depth := name.count(".")) < len(self._widths):
            return [worker(f"{name}.{n}", **self._more) for n in range(self._widths[depth])]
        return f"did {name}"


@guarantee("guard.queue")
@virtual_time
async def test_children_past_max_live_all_run_in_their_turn(system):
    crowd = Crowd(12)
    async with service(crowd, system, max_live=5) as host:
        run = host.run("go")
        events = await events_of(run)
    assert (crowd.peak, crowd.begun[1:]) == (5, [f"go.{n}" for n in range(12)])
    assert (await run.result).denials == ()
    states = [event.state for event in of_type(events, "agent") if event.agent_id == "worker-6"]
    assert states == ["queued", "starting", "working", "done"]


@guarantee("guard.queue")
@everywhere
async def test_a_queued_child_is_listed_and_can_be_told_and_stopped(system):
    busy, listed = Pause(), []

    async def look(request):
        await busy.reached.wait()
        listed.extend(await host.agents())
        return [stop("worker-2"), send("worker-3", "Be brief.")]

    starts = [worker(prompt, run_in_background=True) for prompt in "abc"]
    cast = Cast(starts, look, busy.releasing(), a=[busy])
    async with service(cast, system, max_live=1) as host:
        assert (await host.run("go").result).outcome == "completed"
    assert [each.queued for each in listed] == [False, True, True]
    assert ["queued" in each.content for each in cast.results()[:3]] == [False, True, True]
    assert not cast["b"].requests
    assert "Be brief." in cast["c"].requests[0].messages[-1].content


@guarantee("guard.queue")
@every_way
@pytest.mark.parametrize("background", [False, True])
@virtual_time
async def test_the_queue_outlives_a_restart_and_keeps_to_max_live(system, how, background):
    crowd = Crowd(6, run_in_background=background)
    async with Lives(system, crowd, how, max_live=2) as lives:
        lives.chat.run("go")
        await asyncio.sleep(1.5)
        chat = await lives.restart()
        assert (await chat.resume().result).outcome == "completed"
        assert [lives.heard().count(f"did go.{n}") for n in range(6)] == [1] * 6
    assert crowd.peak == 2 + background  # the parent goes on beside those in the background


@guarantee("guard.lend")
@pytest.mark.parametrize("max_live", [1, 3])
@pytest.mark.parametrize("background", [False, True])
@virtual_time
async def test_a_tree_that_is_wider_than_max_live_at_every_level_finishes(system, max_live, background):
    crowd = Crowd(3, 2, 2, run_in_background=background)
    async with service(crowd, system, max_live=max_live) as host:
        result = await host.run("go").result
    assert (result.outcome, result.denials, len(crowd.begun)) == ("completed", (), 1 + 3 + 6 + 12)
    assert background or crowd.peak == max_live


def for_ever():
    numbers = itertools.count()

    async def model(request):
        if current_run().parent or request.messages[-1].is_error:
            return "Done."
        return [worker(f"job {next(numbers)}") for _ in range(70)]

    return Scripted(model)


@guarantee("guard.default")
@pytest.mark.parametrize(("budget", "started"), [(None, 200), (Budget(max_agents=205), 205)])
async def test_a_model_that_delegates_for_ever_is_refused(budget, started):
    async with service(for_ever(), budget=budget) as host:
        result = await host.run("go").result
    assert (result.tool_uses, len(result.denials)) == (210, 210 - started)
    assert f"may start {started} agents" in result.denials[0].reason


@guarantee("guard.default")
async def test_agents_that_all_ignore_their_refusals_come_to_an_end():
    requests = itertools.count()

    async def stubborn(request):
        number = next(requests)
        return [worker(f"job {number}.{n}") for n in range(3)] if request.tools else "I give up."

    async with service(Scripted(stubborn), budget=Budget(max_agents=10)) as host:
        result = await host.run("go").result
    assert (result.outcome, result.reason, result.text) == ("failed", "repeated-calls", "I give up.")
    assert (
        next(requests) <= 11 * 8
    )  # each agent may start some, is refused five times, and has its last words


@guarantee("guard.default")
@every_way
@virtual_time
async def test_the_default_covers_the_whole_tree_across_a_restart(system, how, monkeypatch):
    monkeypatch.setattr("retinue.delegation.quota.DEFAULT_CAPS", {"model": 5})
    crowd = Crowd(2, 1, 2)
    async with Lives(system, crowd, how) as lives:
        lives.chat.run("go")
        await asyncio.sleep(1.5)
        result = await lives.resumed()
    assert (len(set(crowd.begun)) - 1, len(result.denials)) == (5, 3)


@guarantee("guard.default")
@everywhere
async def test_every_child_that_a_limit_refused_is_a_denial(system):
    async with service(
        Cast([worker(f"job {n}") for n in range(8)]), system, budget=Budget(max_agents=5)
    ) as host:
        denials = (await host.run("go").result).denials
    assert [(each.tool, each.arguments[-7:-2]) for each in denials] == [
        ("agent", f"job {n}") for n in (5, 6, 7)
    ]
    result = await start(subagents(system, max_live=1), [task("a"), task("b")]).result
    assert ["the limit is 1" in each.reason for each in result.denials] == [True]
