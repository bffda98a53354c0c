"""What a daemon's own work needs of the bus and of `Subagents`."""

import asyncio

import pytest

from retinue import AgentLoop, CompletionBus, Subagents
from retinue.protocol import Deliverable, Operation

from support.harness import (
    TYPES,
    Model,
    answer,
    call,
    echo,
    events_of,
    everywhere,
    held,
    now,
    of_type,
    one,
    start,
    subagents,
    task,
    virtual_time,
    wait,
)
from support.projects import Cast
from support.tenants import service, worker


@everywhere
async def test_the_bus_counts_its_queue_keeps_a_turns_origin_and_says_what_it_closed(system):
    bus = CompletionBus(system)
    await bus.open("build-7", "build")
    await bus.open("deploy-2", "deploy", "To staging")
    await bus.settle("build-7", Deliverable("build", body="Green.", extras={"commit": "abc"}))
    assert [await bus.queued(), await bus.queued()] == [1, 1]
    assert await bus.close_all() == (Operation("deploy-2", "deploy", "To staging"),)
    [turn] = await bus.drain()
    assert (turn.origin.operation, turn.extras) == ("build-7", (("commit", "abc"),))
    assert (await bus.queued(), await bus.close_all()) == (0, ())


@virtual_time
async def test_a_parked_loop_names_what_it_awaits_lends_its_slot_and_counts_the_time_apart(system):
    async def think(request):
        await asyncio.sleep(2)
        return "Waiting."

    bus, hooked = CompletionBus(system), []

    async def take_back(**about):
        hooked.append((now(), about))

    await bus.open("build-7", "build")
    model = Model(think, think)
    loop = AgentLoop(
        [model], bus=bus, on_park=lambda **about: hooked.append((now(), about)), on_unpark=take_back
    )
    run = loop.run("go")
    await asyncio.sleep(10)
    bus.settle("build-7", Deliverable("build", body="Green.", extras={"commit": "abc"}))
    events, result = await events_of(run), await run.result
    assert [(each.state, each.awaiting) for each in of_type(events, "state")] == [
        ("waiting", ("build-7",)),
        ("working", ()),
    ]
    assert hooked == [(2, {"awaiting": ("build-7",)}), (10, {"awaiting": ("build-7",), "outcome": "news"})]
    assert (result.working_seconds, result.parked_seconds) == (4, 8)
    origin = model.seen("user")[-1].origin
    assert (origin.operation, dict(origin.extras)) == ("build-7", {"commit": "abc"})


@virtual_time
async def test_a_loop_that_is_cancelled_while_parked_is_unparked_once(system):
    bus, hooked = CompletionBus(system), []
    await bus.open("build-7", "build")
    run = start(
        None,
        bus=bus,
        on_park=lambda **_: hooked.append("park"),
        on_unpark=lambda outcome, **_: hooked.append(outcome),
    )
    await asyncio.sleep(1)
    run.cancel()
    await run.drained
    assert hooked == ["park", "error"]


@pytest.mark.parametrize(
    "turns", [[], [worker("job")], [worker("job", run_in_background=True), wait("worker-1")]]
)
@everywhere
async def test_a_run_with_nothing_outstanding_never_says_that_it_waits(system, turns):
    async with service(Cast(*turns), system) as host:
        assert of_type(await events_of(host.run("go")), "state") == []


@pytest.mark.parametrize("answered", [True, False])
@virtual_time
async def test_an_ignored_question_can_stay_open_until_it_is_answered_or_the_run_is_idle(system, answered):
    provider, children = held(system, background=True, unanswered="wait")
    model = Model(task("job"), "Waiting.", "I must ask the user.", answer("worker-1", "Blue."))
    run = AgentLoop([model], provider=provider, bus=CompletionBus(system), park_idle_timeout=600).run("go")
    await asyncio.sleep(1)
    outcome = provider.post_question("worker-1", "Which colour?")
    await asyncio.sleep(500)
    assert (outcome.done(), len(model.requests)) == (False, 3)
    if answered:
        run.steer("Blue.")
        assert (await outcome).action == "accept"
        children.release("job")
        assert (await run.result).outcome == "completed"
    else:
        assert ((await run.result).reason, (await outcome).action) == ("park-idle", "cancel")


@everywhere
async def test_subagents_checks_its_options_when_it_is_built_and_lists_its_types(system):
    with pytest.raises(TypeError, match="inner must be a provider"):
        Subagents(system, types=TYPES, spawn=echo, inner=[echo])
    with pytest.raises(ValueError, match="unanswered"):
        subagents(system, unanswered="never")
    assert subagents(system).types == TYPES


@everywhere
async def test_a_childs_turn_names_its_call_and_the_acknowledgement_mentions_task_wait(system):
    model = Model(task("job", id="call-77"))
    await (
        AgentLoop([model], provider=subagents(system, background=True), bus=CompletionBus(system))
        .run("go")
        .drained
    )
    assert "task_wait" in model.seen("tool")[0].content
    assert "call-77" in model.seen("user")[-1].content


@virtual_time
async def test_stray_keys_are_sorted_and_a_decline_needs_no_reason(system):
    provider, children = held(system)
    started = asyncio.ensure_future(one(provider, task("job")))
    await children.started("job")
    outcome = provider.post_question("worker-1", "Which colour?")
    await started
    refusal = await one(provider, call("task_answer", agent_id="worker-1", zebra=1, apple=2))
    assert '"apple", "zebra"' in refusal.content
    assert "still waiting" in refusal.content
    assert not (await one(provider, answer("worker-1", decline=True))).is_error
    assert (await outcome).action == "decline"
    children.release("job")
