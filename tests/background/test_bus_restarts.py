"""What is put on an application's own bus, around the restarts of a loop."""

import asyncio
import contextlib

import pytest

from retinue import (
    AgentLoop,
    Chat,
    Child,
    CompletionBus,
    Hooks,
    OperationRefused,
    Run,
    Session,
    Tools,
    current_run,
)
from retinue.protocol import Deliverable

from support.harness import Model, call, everywhere, forever, subagents, task, virtual_time
from support.restarts import Lives, standstill

PASSED = Deliverable("build", body="It passed.")
pytestmark = pytest.mark.guarantee("durable.mailbox")


@contextlib.contextmanager
def life(system, path, bus=None):
    with Session(path) as session:
        bus = bus or CompletionBus(system)
        yield AgentLoop([Model("Waiting.")], system=system, bus=bus, session=session), bus


async def crash_while_it_waits(system, path, operation):
    with life(system, path) as (loop, bus):
        await bus.open(operation, "build")
        run = loop.run("Build it.")
        async for event in run.events():
            if event.type == "state" and event.state == "waiting":
                break
        stored = path.read_bytes()
        run.cancel()
        await run.drained
    path.write_bytes(stored)


def times_heard(loop):
    return sum(each.content == "It passed." for each in loop.messages)


@everywhere
async def test_a_message_pushed_before_the_first_run_outlives_its_process(system, tmp_path):
    with life(system, tmp_path / "s") as (_, bus):
        assert await bus.push(PASSED)
    with life(system, tmp_path / "s") as (loop, _):
        await loop.run("go").result
        assert times_heard(loop) == 1


@everywhere
async def test_a_message_pushed_while_the_session_is_closed_reaches_the_next_loop(system, tmp_path):
    with life(system, tmp_path / "s") as (loop, bus):
        await loop.run("go").drained
    assert await bus.push(PASSED)
    with life(system, tmp_path / "s", bus) as (loop, _):
        await loop.run("Any news?").result
        assert times_heard(loop) == 1


@everywhere
async def test_a_bus_that_moves_to_a_loop_with_no_session_still_brings_its_messages(system, tmp_path):
    with life(system, tmp_path / "s") as (first, bus):
        await first.run("go").drained
        loop = AgentLoop([Model()], system=system, bus=bus)
        assert await bus.push(PASSED)
        await loop.run("Any news?").result
        assert times_heard(loop) == 1


@everywhere
async def test_a_message_that_the_application_drains_as_a_run_begins_is_heard_once(system, tmp_path):
    with life(system, tmp_path / "s") as (loop, bus):
        await bus.push(PASSED)
        run = loop.run("go")
        drained = await bus.drain()
        await run.result
        assert len(drained) + times_heard(loop) == 1


@pytest.mark.parametrize("settled", ["before", "at once", "twice"])
@everywhere
async def test_an_operation_is_settled_before_its_run_has_resumed(system, tmp_path, settled):
    await crash_while_it_waits(system, tmp_path / "s", "build-17")
    with life(system, tmp_path / "s") as (loop, bus):
        settling = [bus.settle("build-17", PASSED) for _ in range(2 if settled == "twice" else 1)]
        if settled == "before":
            await settling[0]
        result = await loop.resume().result
        assert [await each for each in settling] == [True, False][: len(settling)]
        assert (result.outcome, times_heard(loop)) == ("completed", 1)


@everywhere
async def test_a_new_bus_has_what_is_on_record_before_its_run_resumes(system, tmp_path):
    await crash_while_it_waits(system, tmp_path / "s", "build-17")
    with life(system, tmp_path / "s") as (_, bus):
        assert [each.id for each in await bus.operations()] == ["build-17"]
        await bus.push(PASSED)
    with life(system, tmp_path / "s") as (loop, bus):
        assert (await bus.quiet(), await bus.queued(), await bus.wait()) == (False, 1, False)
        assert [each.body for each in await bus.drain()] == ["It passed."]
        assert [each.id for each in await bus.close_all()] == ["build-17"]
        assert ((await loop.resume().result).outcome, times_heard(loop)) == ("completed", 0)


@everywhere
async def test_a_bus_that_is_given_its_session_again_has_each_message_once(system, tmp_path):
    with life(system, tmp_path / "s") as (_, bus):
        await bus.push(PASSED)
    with life(system, tmp_path / "s", bus):
        assert len(await bus.drain()) == 1


@everywhere
async def test_an_answer_from_before_a_restart_is_withdrawn_once_it_is_collected(system, tmp_path):
    with life(system, tmp_path / "s") as (_, bus):
        await bus.open("build-17", "build")
        await bus.settle("build-17", PASSED)
    with life(system, tmp_path / "s") as (_, bus):
        assert await bus.queued() == 1
        await bus.settle("build-17", collected=True)
        assert await bus.quiet()


@pytest.mark.parametrize("start", [AgentLoop.resume, lambda loop: loop.run("Again.")])
@virtual_time
async def test_an_operation_from_before_a_restart_may_be_opened_again_once(system, tmp_path, start):
    await crash_while_it_waits(system, tmp_path / "s", "build-17")
    with life(system, tmp_path / "s") as (loop, bus):
        await bus.open("build-17", "build")
        with pytest.raises(OperationRefused):
            await bus.open("build-17", "build")
        run = start(loop)
        await standstill()
        assert await bus.settle("build-17", PASSED)
        assert ((await run.result).outcome, times_heard(loop)) == ("completed", 1)


@virtual_time
async def test_an_operation_that_a_cancel_closes_as_it_opens_does_not_come_back(system, tmp_path):
    with life(system, tmp_path / "s") as (loop, bus):
        await bus.open("build-17", "build")
        run = loop.run("Build it.")
        await standstill()
        bus.open("build-18", "build")
        run.cancel()
        await standstill()
    with life(system, tmp_path / "s") as (_, bus):
        assert await bus.quiet()


@virtual_time
async def test_a_new_run_that_is_cancelled_at_once_leaves_the_last_ones_operations_open(system, tmp_path):
    await crash_while_it_waits(system, tmp_path / "s", "build-17")
    with life(system, tmp_path / "s") as (loop, bus):
        (run := loop.run("Again.")).cancel()
        await run.drained
        assert await bus.settle("build-17", PASSED)
        assert ((await loop.resume().result).outcome, times_heard(loop)) == ("completed", 1)


async def build() -> None:
    """Starts a build."""
    await current_run().bus.open("build-17", "build")


@pytest.mark.parametrize("end", [lambda chat: chat.settle("build-17", "It failed."), Chat.cancel])
@virtual_time
async def test_an_operation_that_the_chat_has_ended_during_a_suspend_is_settled_no_more(system, end):
    async with Lives(system, Model(call("build")), "suspend", tools=Tools(build), allow=["build"]) as lives:
        run = lives.chat.send("go")
        assert await end(await lives.restart())
        assert not await run.bus.settle("build-17", PASSED)


@virtual_time
async def test_an_operation_is_settled_while_its_run_is_suspended(system):
    async with Lives(system, Model(call("build")), "suspend", tools=Tools(build), allow=["build"]) as lives:
        run = lives.chat.send("go")
        chat = await lives.restart()
        assert [each.id for each in await run.bus.operations()] == ["build-17"]
        assert await run.bus.settle("build-17", PASSED)
        assert ((await chat.resume().result).outcome, times_heard(chat)) == ("completed", 1)


@virtual_time
async def test_a_hosts_bus_takes_nothing_once_the_conversation_has_left_memory(system):
    async with Lives(system, Model(forever)) as lives:
        run = lives.chat.send("go")
        await standstill()
        bus = run.bus
        assert await bus.push(PASSED)
        await lives.chat.__aexit__()
        assert not await bus.push(PASSED)
        with pytest.raises(OperationRefused, match="has let this conversation go"):
            await bus.open("build-17", "build")


@everywhere
async def test_a_new_run_closes_the_old_runs_operations_and_keeps_its_own(system, tmp_path):
    await crash_while_it_waits(system, tmp_path / "s", "build-17")
    await crash_while_it_waits(system, tmp_path / "s", "build-18")
    with life(system, tmp_path / "s") as (loop, bus):
        assert [await bus.settle(id, PASSED) for id in ("build-17", "build-18")] == [False, True]
        assert ((await loop.resume().result).outcome, times_heard(loop)) == ("completed", 1)


@virtual_time
async def test_a_childs_answer_outlives_a_crash_and_then_a_cancel_of_the_resume(system, tmp_path):
    async def pause() -> None:
        """Waits."""
        await forever()

    async def cancelled_at_its_pause(session, start):
        provider = subagents(system, background=True, inner=Tools(pause, safe_to_repeat=["pause"]))
        loop = AgentLoop([model], provider=provider, bus=CompletionBus(system), session=session)
        run = start(loop)
        await standstill()
        stored = session.path.read_bytes()
        run.cancel()
        await run.drained
        return loop, stored

    model = Model([task("job"), call("pause")])
    with Session(path := tmp_path / "s") as session:
        _, stored = await cancelled_at_its_pause(session, lambda loop: loop.run("go"))
    path.write_bytes(stored)
    with Session(path) as session:
        loop, _ = await cancelled_at_its_pause(session, AgentLoop.resume)
        await loop.run("Well?").result
    assert [each.origin.agent_id for each in model.seen("user") if each.origin] == ["worker-1"]


@pytest.mark.guarantee("background.said-once")
@virtual_time
async def test_an_answer_that_is_left_for_the_next_run_is_withdrawn_once_it_is_collected(system):
    async def slowly(*_):
        await asyncio.sleep(5)

    async def child():
        return "Found it."

    bus = CompletionBus(system)
    provider = subagents(system, lambda spec: Child(Run.start(child)), background=True)
    loop = AgentLoop([Model(task("job"))], provider=provider, bus=bus, hooks=Hooks(child_ended=slowly))
    run = loop.run("go")
    await standstill()
    (operation,) = await bus.operations()
    run.cancel()
    await run.drained
    assert await bus.queued() == 1
    await bus.settle(operation.id, collected=True)
    assert await bus.queued() == 0
