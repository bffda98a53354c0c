"""A suspend stops a tree so that it can go on, and a cancel so that it cannot."""

import asyncio

import pytest

from retinue import Budget, Host, Tools

from support.harness import Model, call, forever, now, virtual_time
from support.model_wire import check_pairs
from support.projects import Cast, Pause, agent, background
from support.restarts import Disk, Lives, every_way, paid, standstill

pytestmark = pytest.mark.guarantee("durable.suspend")


def ending(result):
    return result.outcome, result.reason


@pytest.mark.parametrize("how", ["leave", "suspend"])
@virtual_time
async def test_a_suspended_run_is_listed_and_resumed(system, how):
    async with Lives(system, Cast(agent("job", "worker"), job=[forever]), how) as lives:
        run = lives.chat.run("go")
        await lives.restart()
        assert ending(await run.result) == ("cancelled", "suspended")
        assert (await lives.host.unfinished(), await lives.host.agents()) == (["c"], [])
        (resumed,) = await lives.host.resume_all()
        assert ending(await resumed.result) == ("completed", None)
        assert await lives.host.unfinished() == await lives.host.resume_all() == []


@pytest.mark.parametrize("entered", [True, False])
@pytest.mark.parametrize(("cap", "ends"), [(1000, ("completed", None)), (50, ("failed", "budget-exhausted"))])
@virtual_time
async def test_a_run_that_is_suspended_before_its_first_step_keeps_its_prompt_and_terms(
    system, entered, cap, ends
):
    cast = Model(paid("no number"), paid("7"))
    options = {"system": system, "store": Disk(), "workspace": False}
    async with Host(cast, **options) as host:
        chat = host.conversation(id="c")
        if entered:
            await chat.__aenter__()
        run = chat.run("go", output={"type": "integer"}, budget=Budget(max_total_tokens=cap))
    assert ending(await run.result) == ("cancelled", "suspended")
    async with Host(cast, **options) as host:
        (resumed,) = await host.resume_all()
        result = await resumed.result
    assert (ending(result), result.output) == (ends, 7 if cap == 1000 else None)


@pytest.mark.parametrize("grace", [3, 60])
@virtual_time
async def test_a_grace_lets_what_is_in_flight_finish_and_starts_nothing(system, grace):
    async def slow() -> str:
        """Takes a while."""
        await asyncio.sleep(10)
        return "slow result"

    async def thinking(request):
        await asyncio.sleep(3)
        return call("slow")

    cast = Cast([agent("a", "worker"), agent("b", "worker")], a=[call("slow")], b=[thinking])
    async with Lives(system, cast, tools=Tools(slow), allow=["slow"]) as lives:
        run, began = lives.chat.run("go"), now()
        await standstill()
        await lives.chat.suspend(grace)
        assert now() - began == pytest.approx(min(1 + grace, 10), abs=0.1)
        assert ending(await run.result) == ("cancelled", "suspended")
        assert len(cast["a"].requests) == 1
        await lives.resumed()
    assert ("slow result" if grace == 60 else "outcome is unknown") in cast.results("a")[0].content
    assert (len(cast["b"].requests), cast.results("b")[0].content) == (2, "slow result")


@every_way
@pytest.mark.parametrize("when", ["before a suspend", "during a grace", "of the resumed run"])
@virtual_time
async def test_a_cancel_is_final(system, how, when):
    cast = Cast(background("a", "worker"), agent("b", "worker"), a=[forever], b=[forever])
    async with Lives(system, cast, how) as lives:
        run = lives.chat.run("go")
        await standstill()
        if when == "during a grace":
            lives.chat.suspend(60)
        elif when == "of the resumed run":
            run = (await lives.restart()).resume()
        run.cancel()
        await lives.chat.suspend()
        assert ending(await run.result) == ("cancelled", None)
        chat = await lives.restart()
        assert await lives.host.unfinished() == await lives.host.resume_all() == []
        assert ending(await chat.resume().result) == ("cancelled", None)
        assert ending(await chat.run("Something else.").result) == ("completed", None)
    check_pairs(cast.root.requests[-1].messages)
    assert len(cast["a"].requests) == len(cast["b"].requests) == 1


@every_way
@pytest.mark.parametrize("steps", range(0, 12, 2))
@virtual_time
async def test_a_cancel_while_resuming_leaves_the_conversation_fit_for_a_new_run(system, how, steps):
    cast = Cast(background("a", "worker"), agent("b", "worker"), a=[forever] * 2, b=[forever] * 2)
    async with Lives(system, cast, how) as lives:
        lives.chat.run("go")
        chat = await lives.restart()
        run = chat.resume()
        for _ in range(steps):
            await asyncio.sleep(0)
        run.cancel()
        assert ending(await chat.run("Something else.").result) == ("completed", None)
        assert lives.heard().count("worker-2 was") == 1
    check_pairs(cast.root.requests[-1].messages)


@virtual_time
async def test_a_call_whose_start_was_still_being_stored_runs_after_the_resume(system):
    ran, thinking = [], Pause(call("effect"))

    async def effect() -> str:
        """Has an effect."""
        ran.append(now())
        return "done"

    cast = Cast(thinking)
    async with Lives(system, cast, "suspend", tools=Tools(effect), allow=["effect"]) as lives:
        lives.chat.run("go")
        await standstill()
        lives.store.away = True
        thinking.releasing()(None)
        await standstill()
        suspended, lives.store.away = lives.chat.suspend(), False
        await suspended
        assert ran == []
        await lives.resumed()
    assert (len(ran), cast.results()[0].content) == (1, "done")
