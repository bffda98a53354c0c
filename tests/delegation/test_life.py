import asyncio

import pytest

from retinue import Child, Session, Tools
from retinue.protocol import LiveAgent, Reply, RunResult, Spent

from support.harness import (
    Children,
    answer,
    begin,
    call,
    echo,
    everywhere,
    held,
    idle_run,
    ignoring_cancels,
    now,
    one,
    start,
    subagents,
    task,
    until,
    virtual_time,
    wait,
)

guarantee = pytest.mark.guarantee


class Lingering:
    """A `spawn` whose children answer after 1 s, and leave a tool at work until `finish` is set."""

    def __init__(self):
        self.finish, self.cancels = asyncio.Event(), 0

    async def write(self) -> str:
        """Write a file."""
        while not self.finish.is_set():
            try:
                await self.finish.wait()
            except asyncio.CancelledError:
                self.cancels += 1
        return "written"

    def __call__(self, spec):
        turns = call("write"), Reply("the answer", spent=Spent(input_tokens=7))
        self.run = start(Tools(self.write), *turns, tool_timeout=1)
        return Child(self.run, "child.jsonl")


def settles(session):
    return [record.payload for record in session.records() if record.type == "subagent-settled"]


@guarantee("life.slot")
@everywhere
async def test_the_slot_is_held_before_spawn_is_called(system):
    async def spawn(spec):
        seen.extend([await provider.live_count(), (await one(provider, task("b"))).is_error])
        return echo(spec)

    seen, provider = [], subagents(system, spawn, max_live=1)
    await one(provider, task("a"))
    assert seen == [1, True]


@guarantee("life.slot")
@virtual_time
async def test_the_call_is_answered_at_the_result_and_the_slot_held_until_drained(system):
    spawn = Lingering()
    provider = subagents(system, spawn, max_live=1)
    assert (await one(provider, task("a"))).content == "the answer"
    await asyncio.sleep(29)
    assert (await one(provider, task("b"))).is_error
    spawn.finish.set()
    await spawn.run.drained
    assert await provider.live_count() == 0
    assert not (await one(provider, task("b"))).is_error


@guarantee("life.wedged")
@guarantee("guard.max-live")
@virtual_time
async def test_a_wedged_child_is_listed_and_cancellable_but_holds_nothing(system):
    spawn = Lingering()
    provider = subagents(system, lambda spec: (spawn if spec.prompt == "a" else echo)(spec), max_live=1)
    run = start(provider, task("a"))
    await run.result
    answered = now()
    await run.drained
    assert now() - answered == pytest.approx(30, abs=0.5)
    assert [agent.wedged for agent in await provider.live_agents()] == [True]
    assert not (await one(provider, task("b"))).is_error

    cancels = spawn.cancels
    assert await provider.cancel_children() == 1
    await asyncio.sleep(1)
    assert spawn.cancels == cancels + 1
    spawn.finish.set()
    await spawn.run.drained
    assert await provider.owned_count() == 0


@guarantee("life.snapshot")
@virtual_time
async def test_the_snapshot_shows_each_state_in_order_of_admission(system):
    lingering, children = Lingering(), Children()

    async def spawn(spec):
        await asyncio.sleep(1000 if spec.prompt == "queued" else 0)
        return (lingering if spec.prompt == "lingers" else children)(spec)

    provider = subagents(system, spawn)
    await one(provider, task("lingers"))
    await asyncio.sleep(31)
    batch = begin(provider, task("queued", "reviewer", label="Later"), task("works"), task("lingers"))
    await asyncio.sleep(5)
    assert await provider.live_agents() == [
        LiveAgent("worker-1", "worker", None, "child.jsonl", starting=False, draining=True, wedged=True),
        LiveAgent("reviewer-2", "reviewer", "Later", "", starting=True, draining=False, wedged=False),
        LiveAgent("worker-3", "worker", None, "", starting=False, draining=False, wedged=False),
        LiveAgent("worker-4", "worker", None, "child.jsonl", starting=False, draining=True, wedged=False),
    ]
    assert (await provider.owned_count(), await provider.live_count()) == (4, 3)
    lingering.finish.set()
    children.release("queued", "works")
    await batch
    assert await provider.live_agents() == []


@guarantee("life.settle-once")
@pytest.mark.parametrize("waiters", [0, 1, 3])
@everywhere
async def test_an_end_is_recorded_and_billed_once_before_the_slot_goes(system, waiters):
    provider, children = held(system)
    run = idle_run(system, session=Session())
    first = begin(provider, task("a"), run=run)
    await children.started("a")
    provider.post_question("worker-1", "Which?")
    await first
    await one(provider, answer("worker-1", "This."), run=run)
    waits = [begin(provider, wait("worker-1"), run=run) for _ in range(waiters)]
    await provider.live_count()
    children["a"].release(RunResult("completed", "found", spent=Spent(input_tokens=7)))

    async def slot_is_free():
        return await provider.owned_count() == 0

    await until(slot_is_free)
    assert (len(settles(run.session)), run.spent) == (1, Spent(input_tokens=7))
    await asyncio.gather(*waits, one(provider, wait("worker-1"), run=run))
    assert (len(settles(run.session)), run.spent) == (1, Spent(input_tokens=7))


@guarantee("life.settle-once")
@virtual_time
async def test_a_child_that_was_given_up_on_does_not_settle_again(system):
    provider, children = held(system)
    children["a"].stubborn = True
    run = idle_run(system, session=Session())
    batch = begin(provider, task("a"), run=run)
    await children.started("a")
    provider.cancel_children()
    await batch
    children["a"].release(RunResult("completed", "late", spent=Spent(input_tokens=7)))
    await asyncio.sleep(1)
    assert [settle["outcome"] for settle in settles(run.session)] == ["unknown"]
    assert run.spent == Spent(input_tokens=7)


@guarantee("cancel.window")
@virtual_time
async def test_between_result_and_drained_the_answer_stands_and_the_rest_is_told_to_stop(system):
    spawn = Lingering()
    provider = subagents(system, spawn)
    await one(provider, task())
    await asyncio.sleep(1)
    cancels = spawn.cancels
    assert await provider.cancel_children() == 1
    await asyncio.sleep(1)
    assert spawn.cancels == cancels + 1
    result = await one(provider, wait("worker-1"))
    assert (result.content, result.is_error) == ("the answer", False)
    spawn.finish.set()


@guarantee("life.slot")
@virtual_time
async def test_a_parent_drains_only_after_its_grandchild_has(system):
    finish = asyncio.Event()

    async def write() -> None:
        """Write a file."""
        await ignoring_cancels(finish)

    def spawn(spec):
        if spec.prompt == "middle":
            return Child(start(provider, task("leaf")))
        return Child(start(Tools(write), call("write"), tool_timeout=1))

    provider = subagents(system, spawn)
    run = start(provider, task("middle"))
    await run.result
    await asyncio.sleep(10)
    assert not run.drained.done() and await provider.live_count() == 2
    finish.set()
    await run.drained
    assert await provider.owned_count() == 0
