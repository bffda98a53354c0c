"""Starting a background child, and who carries its end."""

import asyncio

import pytest

from retinue import AgentLoop, Child, CompletionBus, Tools

from support.family import Family, automated
from support.harness import (
    Children,
    Model,
    begin,
    call,
    events_of,
    everywhere,
    held,
    idle_run,
    ignoring_cancels,
    now,
    of_type,
    one,
    start,
    subagents,
    task,
    virtual_time,
    wait,
)


@pytest.mark.guarantee("background.off")
@everywhere
async def test_without_the_option_a_bus_is_not_used_and_nothing_mentions_it(system):
    provider, children = held(system)
    bus = CompletionBus(system)
    batch = begin(provider, task("a"), run=idle_run(system, bus=bus))
    await children.started("a")
    assert await bus.quiet()
    children.release("a")
    assert (await batch)[0].content == "answer to a"
    declared = repr(await provider.tools_for_llm()).lower()
    assert not [
        words for words in ("background", "by itself", "by themselves", "automated") if words in declared
    ]


@pytest.mark.guarantee("background.off")
@everywhere
async def test_with_the_option_the_descriptions_say_that_answers_arrive(system):
    tools = {tool.name: tool.description for tool in await subagents(system, background=True).tools_for_llm()}
    assert "arrives by itself" in tools["task"]
    assert "only when you can do nothing else" in tools["task_wait"]


@pytest.mark.guarantee("background.ack")
@everywhere
async def test_the_call_returns_a_short_acknowledgement_and_the_operation_lasts_until_the_result(system):
    family = Family(system, background=True)
    prompt = "A long brief. " * 1000
    result = await family.one(task(prompt, label="long " * 1000))
    assert result.content.startswith("STATUS: started") and not result.is_error and len(result.content) < 400
    assert all(
        words in result.content for words in ("worker-1", "automated message", "end your turn", "safe")
    )
    assert len(await family.bus.operations()) == 1

    family.children.release(prompt)
    [turn] = await family.turns()
    assert len(turn.head) < 400 and await family.bus.quiet()


@pytest.mark.guarantee("background.ack")
@everywhere
async def test_the_operation_is_open_before_spawn_is_called(system):
    bus, seen = CompletionBus(system), []

    def spawn(spec):
        seen.append(bus.operations())
        return Children()(spec)

    await one(subagents(system, spawn, background=True), task(label="survey"), run=idle_run(system, bus=bus))
    assert [operation.label for operation in await seen[0]] == ["survey"]


@pytest.mark.guarantee("background.ack")
@everywhere
async def test_a_full_bus_refuses_like_max_live(system):
    family = Family(system, background=True, max_outstanding=2, max_identical_spawns=1)
    await family.bus.open("build", "job")
    started, refused = await family.begin(task("a"), task("b"))
    assert not started.is_error and refused.is_error and refused.content.count("2") == 2
    assert (len(family.children.specs), await family.subagents.owned_count()) == (1, 1)

    await family.bus.settle("build")
    assert not (await family.one(task("b"))).is_error, "the refusal counted as an identical spawn"


@pytest.mark.guarantee("background.ack")
@everywhere
async def test_the_call_does_not_wait_for_an_async_spawn_whose_failure_comes_as_a_turn(system):
    may_fail = asyncio.Event()

    async def spawn(spec):
        await may_fail.wait()
        raise OSError("no sandbox")

    model = Model(task(), lambda _: may_fail.set() or "Waiting.")
    await (
        AgentLoop([model], provider=subagents(system, spawn, background=True), bus=CompletionBus(system))
        .run("go")
        .result
    )
    assert model.seen("tool")[0].content.startswith("STATUS: started")
    [turn] = automated(model.requests[-1].messages, "subagent")
    assert "no sandbox" in turn.content


@pytest.mark.guarantee("background.said-once")
@everywhere
async def test_a_parked_wait_carries_the_answer_and_no_turn_does(system):
    parked = asyncio.Event()
    family = Family(system, background=True, on_child_park=lambda **_: parked.set())
    await (await family.start("a"))
    batch = family.begin(wait("worker-1"))
    await parked.wait()
    news = family.bus.wait()
    family.children.release("a")
    assert (await batch)[0].content == "answer to a"
    assert await news is True, "a turn was queued"


@pytest.mark.guarantee("background.said-once")
@everywhere
async def test_with_nobody_waiting_a_turn_carries_it_and_a_later_wait_repeats_it(system):
    family = Family(system, background=True)
    await (await family.start("a"))
    family.children.release("a")
    assert [turn.body for turn in await family.turns()] == ["answer to a"]
    assert (await family.one(wait("worker-1"))).content == "answer to a"
    assert await family.bus.quiet()


@pytest.mark.guarantee("background.said-once")
@everywhere
async def test_a_wait_before_the_drain_withdraws_the_queued_turn(system):
    family = Family(system, background=True)
    await (await family.start("a"))
    family.children.release("a")
    assert await family.bus.wait() is False
    assert (await family.one(wait("worker-1"))).content == "answer to a"
    assert await family.bus.drain() == ()


@pytest.mark.guarantee("background.said-once")
@pytest.mark.parametrize("waited_for", [0, 8, 16])
@everywhere
async def test_sixteen_children_that_end_mid_turn_are_each_heard_once(system, waited_for):
    provider, children = held(system, background=True, max_live=16)
    prompts = [f"job {number:02}." for number in range(16)]

    async def long_turn(request):
        children.release(*prompts)
        for prompt in prompts:
            await children[prompt].run.result
        return [wait(f"worker-{number + 1}") for number in range(waited_for)] or "Thinking."

    loop = AgentLoop(
        [Model([task(prompt) for prompt in prompts], long_turn)], provider=provider, bus=CompletionBus(system)
    )
    assert (await loop.run("go").result).outcome == "completed"
    text = "\n".join(message.content for message in loop.messages)
    assert [text.count(f"answer to {prompt}") for prompt in prompts] == [1] * 16
    assert len(automated(loop.messages, "subagent")) == 16 - waited_for


@pytest.mark.guarantee("provider.abandoned")
@everywhere
async def test_the_answer_that_an_abandoned_wait_was_carrying_comes_as_a_turn(system):
    parked = asyncio.Event()
    family = Family(
        system,
        background=True,
        on_child_park=lambda **_: parked.set(),
        on_child_unpark=lambda **_: batch.cancel(),
    )
    await (await family.start("a"))
    batch = family.begin(wait("worker-1"))
    await parked.wait()
    family.children.release("a")
    assert [turn.body for turn in await family.turns()] == ["answer to a"]
    assert batch.cancelled() and await family.bus.quiet()


@pytest.mark.guarantee("background.closed")
@everywhere
async def test_a_failed_spawn_is_reported_by_its_call_alone(system):
    bus = CompletionBus(system)
    result = await one(
        subagents(system, lambda spec: 1 / 0, background=True), task(), run=idle_run(system, bus=bus)
    )
    assert result.is_error and "ZeroDivisionError" in result.content
    assert await bus.quiet()


@pytest.mark.guarantee("background.closed")
@everywhere
async def test_a_child_cancelled_before_it_starts_is_reported_by_its_call_alone(system):
    family = Family(system, background=True)
    batch = family.begin(task("a"))
    await asyncio.sleep(0)
    family.subagents.cancel_children()
    [result] = await batch
    assert result.is_error and "before it started" in result.content
    assert await family.bus.quiet() and not family.children.specs


@pytest.mark.guarantee("background.closed")
@virtual_time
async def test_an_unstoppable_child_closes_its_operation_and_its_real_answer_still_arrives(system):
    family = Family(system, background=True)
    family.children["a"].stubborn = True
    await (await family.start("a"))
    family.subagents.cancel_children()
    assert "outcome is unknown" in (await family.one(wait("worker-1"))).content
    assert await family.bus.quiet()

    family.children.release("a")
    await asyncio.sleep(1)
    assert [turn.body for turn in await family.bus.drain()] == ["answer to a"]
    assert len(family.records("subagent-settled")) == 1


@pytest.mark.guarantee("background.closed")
@virtual_time
async def test_a_child_that_never_drains_is_heard_at_its_result_and_keeps_no_run_open(system):
    freed = asyncio.Event()

    async def stuck() -> None:
        """Never returns."""
        await ignoring_cancels(freed)

    def spawn(spec):
        return Child(start(Tools(stuck), call("stuck"), "The real answer.", tool_timeout=1))

    provider = subagents(system, spawn, background=True)
    loop, began = AgentLoop([Model(task())], provider=provider, bus=CompletionBus(system)), now()
    run = loop.run("go")
    await run.result
    assert now() - began < 2
    assert "The real answer." in automated(loop.messages, "subagent")[0].content
    await run.drained
    assert [agent.wedged for agent in await provider.live_agents()] == [True]
    freed.set()


@pytest.mark.guarantee("background.closed")
@pytest.mark.parametrize("bus_has_heard", [True, False])
@everywhere
async def test_a_cancelled_run_closes_what_is_open_and_leaves_what_was_queued_to_the_next(
    system, bus_has_heard
):
    provider, children = held(system, background=True)
    bus = CompletionBus(system)

    async def cancelled_mid_turn(request):
        await bus.open("build", "job")
        await children.started("finished", "asking", "working")
        provider.post_question("worker-2", "Which colour?")
        children.release("finished")
        await children["finished"].run.result
        while bus_has_heard and len(await bus.operations()) > 3:
            pass
        first.cancel()
        await asyncio.Event().wait()

    loop = AgentLoop(
        [Model([task("finished"), task("asking"), task("working")], cancelled_mid_turn)],
        provider=provider,
        bus=bus,
    )
    first = loop.run("go")
    await first.drained
    assert await bus.operations() == ()

    assert (await loop.run("again").result).outcome == "completed"
    [turn] = [message for message in loop.messages if message.role == "user" and message.origin]
    assert "answer to finished" in turn.content


@pytest.mark.guarantee("background.mismatch")
@everywhere
async def test_with_no_bus_each_delegation_logs_an_error_and_waits(system):
    model = Model([task("a"), task("b")])
    events = await events_of(AgentLoop([model], provider=subagents(system, background=True)).run("go"))
    assert [result.content for result in model.seen("tool")] == ["answer to a", "answer to b"]
    assert [(log.level, "bus" in log.message) for log in of_type(events, "log")] == [("error", True)] * 2


@pytest.mark.guarantee("background.mismatch")
@everywhere
async def test_outside_any_run_it_waits_too(system):
    assert (await one(subagents(system, background=True), task("a"))).content == "answer to a"
