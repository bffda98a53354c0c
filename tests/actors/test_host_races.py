"""The races that the host side closes, on the whole system. Each seed is another order of delivery."""

import asyncio

import pytest

from retinue import AgentLoop, Child, CompletionBus, Run, Session
from retinue.protocol import RunResult, Spent
from retinue.testing import simulate

from support.family import Family, automated, payloads
from support.harness import Model, subagents, task, wait


def in_many_orders(scenario):
    for seed in range(40):
        simulate(scenario, seed=seed)


@pytest.mark.guarantee("cancel.window")
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("stopper", ["run", "pool"])
def test_a_stop_just_after_a_call_is_sent_means_that_the_child_is_never_built(background, stopper):
    async def scenario(system):
        family = Family(system, background=background)
        batch = family.begin(task("a"))
        await asyncio.sleep(0)
        (family.run.cancel if stopper == "run" else family.subagents.cancel_children)()
        [result] = await batch
        assert result.is_error and not family.children.specs

    in_many_orders(scenario)


@pytest.mark.guarantee("cancel.children")
@pytest.mark.parametrize("background", [False, True])
def test_a_child_whose_admission_is_still_travelling_counts_as_asked_to_stop(background):
    async def scenario(system):
        family = Family(system, background=background, max_live=1)
        batch = family.begin(task("a"), task("refused"))
        await asyncio.sleep(0)
        assert await family.subagents.cancel_children() == 1
        await batch

    in_many_orders(scenario)


@pytest.mark.guarantee("background.said-once")
def test_the_drain_that_follows_a_wait_never_finds_the_same_answer():
    async def scenario(system):
        model = Model(task("a"), wait("worker-1"))
        provider = subagents(system, background=True)
        await AgentLoop([model], provider=provider, bus=CompletionBus(system)).run("go").result
        messages = model.requests[-1].messages
        waited = messages.index(model.seen("tool")[-1])
        assert messages[waited].content == "answer to a"
        assert not automated(messages[waited:], "subagent")

    in_many_orders(scenario)


@pytest.mark.guarantee("life.settle-once")
@pytest.mark.parametrize("background", [False, True])
def test_an_answer_is_recorded_and_billed_before_the_model_sees_it(background):
    async def child():
        return RunResult("completed", "The answer.", spent=Spent(input_tokens=7))

    async def scenario(system):
        session, when_seen = Session(), []

        def look(request):
            if request.messages[-1].content.endswith("The answer."):
                when_seen.append(
                    ([each["result"] for each in payloads(session, "subagent-settled")], run.spent)
                )
            return "Noted."

        provider = subagents(system, lambda spec: Child(Run.start(child)), background=background)
        options = {"provider": provider, "bus": CompletionBus(system), "session": session}
        run = AgentLoop([Model(task(), look, look)], **options).run("go")
        await run.result
        assert when_seen == [(["The answer."], Spent(input_tokens=7))]

    in_many_orders(scenario)
