"""A tool that delegates goes on beside its model, and nobody waits for ever for the other."""

import asyncio

import pytest

from retinue import Tools, current_run
from retinue.testing import Scripted

from support.coded import led_by
from support.harness import answer, call, forever, task, virtual_time, wait
from support.projects import send
from support.restarts import Lives, later, standstill

ASK = call("ask_parent", question="Which?")


class Parts(Scripted):
    """An agent's first prompt names its turns. It has no memory, so it serves after a restart too."""

    def __init__(self, **turns):
        super().__init__(self._turn)
        self._parts = turns

    async def _turn(self, request):
        turns = self._parts[request.messages[1].content]
        turn = turns[min(sum(each.role == "assistant" for each in request.messages), len(turns) - 1)]
        turn = await turn(request) if callable(turn) else turn
        return turn if isinstance(turn, str) else [turn]


async def echo(request):
    return request.messages[-1].content


async def slow_start(prompt: str) -> str:
    """Delegates after a while."""
    await asyncio.sleep(5)
    return (await current_run().delegate("worker", prompt)).text


OPTIONS = {"tools": Tools(slow_start, safe_to_repeat=["slow_start"]), "allow": ["slow_start"]}


async def set_aside(lives):
    run = lives.chat.run("go")
    await standstill()
    lives.chat.send("Still there?")
    return run


@pytest.mark.guarantee("background.question")
@virtual_time
async def test_a_question_wakes_a_model_that_waits_only_for_the_tool(system):
    async def two_steps() -> str:
        """Delegates twice, with a rest between."""
        await current_run().delegate("worker", "job")
        return await slow_start("query")

    model = Parts(
        go=[call("two_steps"), "Yes.", answer("worker-2", "blue"), "Done."], query=[ASK, echo], job=["Did."]
    )
    async with Lives(system, model, tools=Tools(two_steps), allow=["two_steps"]) as lives:
        run = await set_aside(lives)
        assert (await asyncio.wait_for(run.result, 60)).outcome == "completed"
        assert "has returned:\nblue" in lives.heard()


@pytest.mark.guarantee("question.swept")
@pytest.mark.parametrize("then", ["Done.", wait("worker-1")], ids=["ignores it", "waits"])
@virtual_time
async def test_with_no_bus_an_asker_does_not_keep_the_only_slot_from_a_tools_child(system, then):
    root = [task("query"), call("slow_start", prompt="job"), then, "Done."]
    model = Parts(go=root, query=[ASK, "Alone."], job=["Worked."])
    async with Lives(system, model, dialect="task", max_live=1, **OPTIONS) as lives:
        assert (await asyncio.wait_for(lives.chat.run("go").result, 60)).outcome == "completed"
        assert "has returned:\nWorked." in lives.heard()


@pytest.mark.guarantee("durable.resume")
@pytest.mark.parametrize("move", [send("worker-1"), answer("worker-1", "blue"), wait("worker-1")])
@virtual_time
async def test_a_child_that_its_tool_has_yet_to_take_up_is_not_taken_for_gone(system, move):
    root = [call("slow_start", prompt="job"), "Yes.", move, "Waiting."]
    async with Lives(system, Parts(go=root, job=[forever]), **OPTIONS) as lives:
        await set_aside(lives)
        await asyncio.sleep(10)
        (await lives.restart()).send("And now?")
        await asyncio.sleep(10)
        assert "worker-1 is paused" in lives.heard()
        assert [each.agent_id for each in await lives.chat.agents()] == ["worker-1"]


@pytest.mark.guarantee("question.swept")
@virtual_time
async def test_a_question_that_code_passed_on_closes_when_its_asker_is_stopped_in_its_sleep(system):
    async def lead(run, prompt):
        await run.delegate("worker", "query")
        await run.delegate("worker", "job")

    model = Parts(query=[ASK], job=[forever])
    async with Lives(system, model, on_permission=later, **led_by(lead)) as lives:
        lives.chat.run("go")
        await standstill()
        assert len(await lives.chat.prompts()) == 1
        await lives.chat.stop("worker-1")
        await standstill()
        assert await lives.chat.prompts() == []
        assert [each.agent_id for each in await lives.chat.agents()] == ["worker-2"]
