import asyncio
import contextlib
from unittest import mock

import pytest

from retinue import AgentLoop, Budget, Child, Run, Session, Tools
from retinue.backends import BackendError
from retinue.system.future import call_on

from support.harness import (
    Children,
    Model,
    begin,
    call,
    everywhere,
    forever,
    held,
    idle_run,
    ignoring_cancels,
    now,
    on_threads,
    one,
    start,
    subagents,
    task,
    until,
    virtual_time,
    wait,
)

guarantee = pytest.mark.guarantee


async def idle() -> str:
    """Waits."""
    return await forever()


@guarantee("cancel.cascade")
@everywhere
async def test_a_cancel_reaches_every_descendant_without_waiting_for_them(system):
    leaves, loops = Children(), []
    leaves["x"].stubborn = True

    def delegating(*prompts):
        loops.append(AgentLoop([Model([task(prompt) for prompt in prompts])], provider=provider))
        return loops[-1].run("go")

    provider = subagents(system, lambda s: Child(delegating("x", "y")) if s.prompt == "middle" else leaves(s))
    root = delegating("middle", "z")
    await leaves.started("x", "y", "z")
    root.cancel()
    assert (await root.result).outcome == "cancelled"
    for prompt in "xyz":
        await leaves[prompt].cancelled.wait()
    assert not root.drained.done()
    leaves.release("x")
    await root.drained
    for loop in loops:
        assert [(message.role, message.is_error) for message in loop.messages[2:]] == [("tool", True)] * 2
    assert await provider.owned_count() == 0


@guarantee("cancel.cascade")
@guarantee("cancel.window")
@pytest.mark.parametrize("how", ["run", "children"])
@everywhere
async def test_whenever_the_cancel_comes_nothing_new_starts_below(system, how):
    async def cancel_after(steps):
        started = []

        def turn(request):
            started.append("request")
            return [task("a"), task("b")]

        def spawn(spec):
            started.append("spawn")
            return Child(start(provider, *[turn] * 4))

        provider, root = subagents(system, spawn, max_live=6), idle_run(system)
        batch = begin(provider, task("a"), task("b"), run=root)
        for _ in range(steps):
            await asyncio.sleep(0)
        finished = batch.done()
        root.cancel() if how == "run" else provider.cancel_children()
        before = list(started)
        results = await batch
        assert started == before
        assert finished or len(before) > 4 or all(result.is_error for result in results)
        root.cancel()
        await root.drained
        assert await provider.owned_count() == 0

    for steps in range(1, 40, 2):
        await cancel_after(steps)


@guarantee("cancel.terminal")
@pytest.mark.parametrize(
    ("last_turn", "options", "reason"),
    [
        ("done", {}, None),
        (BackendError("gone"), {}, "model-error"),
        (call("look"), {"max_rounds": 1}, "max-rounds"),
        (forever, {"budget": Budget(max_seconds=5)}, "timeout"),
    ],
)
@virtual_time
async def test_a_parent_that_ends_stops_its_child_and_its_question(system, last_turn, options, reason):
    provider, children = held(system)
    run = start(provider, task("a"), last_turn, **options)
    await children.started("a")
    question = provider.post_question("worker-1", "Which?")
    assert (await run.result).reason == reason
    assert (await question).action == "cancel"
    assert (await children["a"].run.result).outcome == "cancelled"


@guarantee("cancel.window")
@pytest.mark.parametrize("submitted", [False, True])
@everywhere
async def test_before_admission_the_child_is_never_built(system, submitted):
    provider, children = held(system)
    run = idle_run(system)
    batch = begin(provider, task(), run=run)
    if submitted:
        await asyncio.sleep(0)
    run.cancel()
    assert (await batch)[0].is_error
    await run.drained
    assert not children.specs


@guarantee("cancel.window")
@everywhere
async def test_a_child_admitted_but_not_yet_spawned_is_never_built(system):
    children = Children()

    def spawn(spec):
        run.cancel()
        return children(spec)

    run = idle_run(system)
    results = await begin(subagents(system, spawn), task("a"), task("b"), run=run)
    assert all(result.is_error for result in results)
    assert [spec.prompt for spec in children.specs] == ["a"]
    assert (await children["a"].run.result).outcome == "cancelled"


@guarantee("cancel.window")
@pytest.mark.parametrize("builds", ["never", "before", "after"])
@everywhere
async def test_an_async_spawn_is_cancelled_and_so_is_a_run_that_comes_back(system, builds):
    entered, runs, model = asyncio.Event(), [], Model(forever)

    async def spawn(spec):
        if builds == "before":
            runs.append(start(None, forever))
        entered.set()
        with contextlib.suppress(asyncio.CancelledError) if builds == "after" else contextlib.nullcontext():
            await forever()
        runs.append(AgentLoop([model]).run("go"))
        return Child(runs[0])

    provider = subagents(system, spawn)
    batch = begin(provider, task())
    await entered.wait()
    assert await provider.cancel_children() == 1
    [result] = await batch
    assert result.is_error and "cancelled" in result.content
    assert [(await run.result).outcome for run in runs] == ["cancelled"] * (builds != "never")
    assert not model.requests


@guarantee("cancel.window")
@everywhere
async def test_after_drained_nothing_is_left_to_cancel(system):
    provider = subagents(system)
    await one(provider, task("a"))
    assert await provider.cancel_children() == 0
    assert (await one(provider, wait("worker-1"))).content == "answer to a"


@guarantee("cancel.children")
@everywhere
async def test_cancel_children_stops_those_of_every_run_and_spares_the_parents(system):
    provider, children = held(system)
    runs = [start(provider, task(prompt), lambda request: request.messages[-1].content) for prompt in "ab"]
    await children.started("a", "b")
    assert await provider.cancel_children() == 2
    for run in runs:
        result = await run.result
        assert result.outcome == "completed" and "was cancelled" in result.text
    assert await provider.cancel_children() == 0
    children.release("c")
    assert (await one(provider, task("c"))).content == "answer to c"


@guarantee("cancel.children")
@on_threads
async def test_cancel_children_from_many_threads_at_once(system):
    provider, children = held(system)
    children["a"].stubborn = children["b"].stubborn = True
    run = idle_run(system, session=Session())
    batch = begin(provider, task("a"), task("b"), run=run)
    await children.started("a", "b")
    asked = [asyncio.to_thread(lambda: provider.cancel_children().get(10)) for _ in range(8)]
    counts = await asyncio.gather(*asked)
    children.release("a", "b")
    await batch
    assert counts == [2] * 8
    assert children["a"].cancelled.is_set() and children["b"].cancelled.is_set()
    assert [record.type for record in run.session.records()].count("subagent-settled") == 2


@guarantee("cancel.children")
@on_threads
async def test_cancel_children_from_a_slow_thread_lets_no_child_take_the_place_of_another(system):
    model, loop = Model(forever, "too late"), asyncio.get_running_loop()
    provider = subagents(system, lambda spec: Child(AgentLoop([model]).run(spec.prompt)))
    run = AgentLoop([Model(call("idle"))], provider=Tools(idle), system=system, max_requests=1).run("go")
    first, second = [begin(provider, task(prompt), run=run) for prompt in "ab"]
    await until(lambda: model.requests)

    def call_and_stall(*arguments):
        call_on(*arguments)
        asyncio.run_coroutine_threadsafe(asyncio.wait([first]), loop).result()

    with mock.patch("retinue.delegation.pool.call_on", call_and_stall):
        await asyncio.to_thread(provider.cancel_children)
    assert [result.is_error for result in [*await first, *await second]] == [True, True]
    assert len(model.requests) == 1
    run.cancel()


@guarantee("cancel.unstoppable")
@pytest.mark.parametrize("stuck_in", ["run", "spawn"])
@virtual_time
async def test_a_child_that_will_not_stop_is_given_up_on(system, stuck_in):
    finish = asyncio.Event()

    async def spawn(spec):
        if stuck_in == "spawn":
            await ignoring_cancels(finish)
        return Child(Run.start(lambda: ignoring_cancels(finish)))

    provider = subagents(system, spawn)
    batch = begin(provider, task())
    await asyncio.sleep(100)
    stopped = now()
    provider.cancel_children()
    await asyncio.sleep(20)
    provider.cancel_children()  # asking again does not restart the grace
    [result] = await batch
    assert now() - stopped == pytest.approx(30, abs=0.5)
    assert result.is_error and "outcome is unknown" in result.content
    assert (await provider.owned_count(), await provider.live_count()) == (1, 0)
    finish.set()
    await asyncio.sleep(1)
    assert await provider.owned_count() == 0
    assert (await one(provider, wait("worker-1"))).content == result.content


@guarantee("cancel.unstoppable")
@virtual_time
async def test_a_cancelled_parent_drains_once_the_grace_is_over(system):
    provider, children = held(system, cancel_grace=5)
    children["a"].stubborn = True
    run = start(provider, task("a"))
    await children.started("a")
    stopped = now()
    run.cancel()
    await run.drained
    assert now() - stopped == pytest.approx(5, abs=0.5)
    children.release("a")


@guarantee("cancel.children")
@virtual_time
async def test_a_child_that_ends_at_the_word_of_a_cancel_is_still_counted(system):
    async def child():
        await told.wait()

    told = asyncio.Event()
    provider = subagents(system, lambda spec: Child(Run.start(child)))
    run = start(provider, [task("a"), task("b")])
    await asyncio.sleep(1)
    asked = provider.cancel_children()
    told.set()
    assert await asked == 2
    await run.drained
