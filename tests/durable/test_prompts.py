"""An open prompt is a record, which a later process can list and answer."""

import asyncio
import gc

import pytest

from retinue import AgentLoop, Budget, Deny, Policy, Tools, current_run

from support.harness import Model, call, virtual_time
from support.projects import Cast, agent, background
from support.restarts import Lives, delegate, every_dialect, every_way, later, standstill

pytestmark = pytest.mark.guarantee("durable.prompt")


def asking(ran, **options):
    async def deploy(version: int) -> str:
        """Deploys."""
        ran.append((current_run().agent_id, version))
        return "deployed"

    return {"tools": Tools(deploy), "on_permission": later} | options


@every_way
@every_dialect
@pytest.mark.parametrize("resumed_first", [False, True])
@virtual_time
async def test_the_very_call_runs_once_in_the_agent_that_asked(system, how, dialect, resumed_first):
    ran, deploy = [], call("deploy", version=7)
    cast = Cast(delegate(dialect, "middle"), middle=[delegate(dialect, "leaf")], leaf=[deploy])
    async with Lives(system, cast, how, dialect, **asking(ran)) as lives:
        lives.chat.run("go")
        await standstill()
        (prompt,) = await lives.chat.prompts()
        assert (prompt.conversation_id, prompt.agent_id, prompt.call_id) == ("c", "worker-2", deploy.id)
        chat = await lives.restart()
        if resumed_first:
            chat.resume()
            await standstill()
        gc.collect(1)
        assert (await chat.prompts(), ran) == ([prompt], [])
        assert [await chat.answer(prompt.id, "once") for _ in range(2)] == [True, False]
        assert (await lives.resumed()).outcome == "completed"
        assert await lives.chat.prompts() == []
    assert (ran, len(cast["leaf"].requests)) == ([("worker-2", 7)], 2)


@virtual_time
async def test_a_reply_holds_in_a_process_that_has_nobody_to_ask(system):
    ran = []
    async with Lives(system, Cast(call("deploy", version=7)), **asking(ran)) as lives:
        lives.chat.run("go")
        chat = await lives.restart(on_permission=None)
        await chat.answer((await chat.prompts())[0].id, "once")
        assert (await chat.resume().result).denials == ()
    assert ran == [(None, 7)]


@every_way
@virtual_time
async def test_a_refusal_holds_though_a_later_grant_covers_the_call(system, how):
    ran = []
    cast = Cast(
        [agent("a", "worker"), agent("b", "worker")],
        a=[call("deploy", version=1)],
        b=[call("deploy", version=2), call("deploy", version=3)],
    )
    async with Lives(system, cast, how, **asking(ran)) as lives:
        lives.chat.run("go")
        chat = await lives.restart()
        first, second = await chat.prompts()
        await chat.answer(first.id, Deny("Not that one."))
        await chat.answer(second.id, "always")
        assert [denial.reason for denial in (await lives.resumed()).denials] == ["Not that one."]
    assert ran == [("worker-2", 2), ("worker-2", 3)]


@every_way
@virtual_time
async def test_a_question_for_the_user_is_answered_after_a_restart(system, how):
    cast = Cast(call("ask_user", question="Which colour?"))
    async with Lives(system, cast, how, on_permission=later) as lives:
        lives.chat.run("go")
        chat = await lives.restart()
        await chat.answer((await chat.prompts())[0].id, "Blue.")
        await chat.resume().result
    assert [result.content for result in cast.results()] == ["Blue."]


@every_way
@virtual_time
async def test_a_call_that_was_never_approved_never_ran(system, how):
    ran, cast = [], Cast(call("deploy", version=7))
    async with Lives(system, cast, how, **asking(ran)) as lives:
        lives.chat.run("go")
        chat = await lives.restart()
        (prompt,) = await chat.prompts()
        await chat.run("Never mind.").result
        assert (await chat.prompts(), await chat.answer(prompt.id, "once"), ran) == ([], False, [])
    assert "never ran" in cast.results()[0].content


@pytest.mark.parametrize("restarted", [False, True])
@virtual_time
async def test_a_wait_for_a_person_counts_towards_no_deadline(system, restarted):
    ran, minute = [], Budget(max_seconds=60)
    cast = Cast(background("middle", "worker"), middle=[agent("leaf", "worker")])
    cast["leaf"].turns = [call("deploy", version=7)]
    async with Lives(system, cast, **asking(ran, budget=minute, child_budget=minute)) as lives:
        run = lives.chat.run("go")
        if restarted:
            run = (await lives.restart()).resume()
        await asyncio.sleep(3 * 3600)
        await lives.chat.answer((await lives.chat.prompts())[0].id, "once")
        assert ((await run.result).outcome, ran) == ("completed", [("worker-2", 7)])
    assert [each["status"] for each in cast.notifications()] == ["completed"]


@virtual_time
async def test_one_policys_approval_does_not_pass_another_that_has_nobody_to_ask(system):
    ran, model = [], Model(call("deploy", version=7))
    provider = Policy(Policy(asking(ran)["tools"]), on_permission=lambda request: "once")
    result = await AgentLoop([model], provider=provider, system=system).run("go").result
    assert (ran, len(result.denials)) == ([], 1)
