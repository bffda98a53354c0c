"""An open prompt is a record, which a later process can list and answer."""

import asyncio
import gc

import pytest

from retinue import AgentLoop, AgentType, Budget, Deny, Hooks, Policy, Tools, current_run
from retinue.hosting.conversations.events import stored_events
from retinue.runs.hooks import Ask

from support.harness import Model, call, virtual_time
from support.projects import Cast, agent, background
from support.restarts import WORKER, Lives, delegate, every_dialect, every_way, later, standstill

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


@pytest.mark.parametrize(
    "refusing",
    [
        {"deny": ["Agent(scout)"]},
        {"hooks": Hooks(before_tool=lambda made: Deny() if "scout" in made.arguments else None)},
    ],
    ids=["rule", "hook"],
)
@virtual_time
async def test_a_refused_call_stays_refused_while_the_rest_of_its_batch_waits(system, refusing):
    def ask_for_a_worker(made):
        return Ask() if "worker" in made.arguments else None

    cast = Cast([agent("a", "scout"), agent("b", "worker")], a=["scouted"], b=["worked"])
    hooks = [Hooks(before_tool=ask_for_a_worker), refusing.get("hooks", Hooks())]
    options = refusing | {"agents": [WORKER, AgentType("scout", "Looks.")], "hooks": hooks}
    async with Lives(system, cast, on_permission=later, **options) as lives:
        lives.chat.run("go")
        chat = await lives.restart(deny=[], hooks=None)
        await chat.answer((await chat.prompts())[0].id, "once")
        assert len((await lives.resumed()).denials) == 1
        assert ("scouted" in lives.heard(), "worked" in lives.heard()) == (False, True)


@every_way
@virtual_time
async def test_the_reason_for_each_prompt_of_a_batch_is_stored_once(system, how):
    calls = [agent("a", "worker"), agent("b", "worker")]
    hooks = Hooks(before_tool=lambda made: Ask(f"Look at {made.id}."))
    cast = Cast(calls, a=["one"], b=["two"])
    async with Lives(system, cast, how, on_permission=later, hooks=hooks) as lives:
        lives.chat.run("go")
        for _ in calls:
            chat = await lives.restart()
            await chat.answer((await chat.prompts())[0].id, "once")
            run = chat.resume()
        await run.result
    warnings = [each.message for each in stored_events(lives.store, "c") if each.type == "log"]
    assert warnings == [f"Look at {each.id}." for each in calls]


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
