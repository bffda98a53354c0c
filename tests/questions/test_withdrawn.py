"""A question ends with the call that asked it, so nobody answers in vain and the child can ask another."""

import asyncio
import contextlib

import pytest

from retinue import AgentLoop, Child, CompletionBus, Session, Tools, ask_parent, current_run

from support.coded import led_by
from support.family import last_message, payloads
from support.harness import Model, answer, call, start, subagents, task, virtual_time, wait
from support.restarts import WORKER, Lives
from support.tenants import service

pytestmark = pytest.mark.guarantee("question.swept")


async def ask_briefly() -> str:
    """Asks, and does not wait long."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(5):
            return str(await current_run().ask_parent("First?"))
    return "No answer."


def impatient(spec):
    model = Model(call("ask_briefly"), call("ask_parent", question="Second?"), last_message)
    return Child(AgentLoop([model], provider=Tools(ask_briefly, ask_parent)).run(spec.prompt))


def after(seconds, turn):
    return lambda _: asyncio.sleep(seconds, turn)


@pytest.mark.parametrize("background", [False, True])
@virtual_time
async def test_a_child_asks_again_after_its_tool_has_given_up(system, background):
    turns = [after(10, answer("worker-1", "late")), wait("worker-1"), answer("worker-1", "blue")]
    model, session = Model(task(), *[wait("worker-1")] * background, *turns, wait("worker-1")), Session()
    provider = subagents(system, impatient, background=background)
    bus = CompletionBus(system) if background else None
    await AgentLoop([model], provider=provider, session=session, bus=bus).run("go").result
    results = model.seen("tool")
    assert results[1 + background].is_error and results[-1].content == "blue"
    assert [each["action"] for each in payloads(session, "subagent-answered")] == ["cancel", "accept"]


@virtual_time
async def test_a_parent_waits_again_once_the_question_is_gone(system):
    def spawn(spec):
        return Child(start(Tools(ask_briefly), call("ask_briefly"), after(100, "Done alone.")))

    model = Model(task(), after(10, wait("worker-1")))
    await AgentLoop([model], provider=subagents(system, spawn)).run("go").result
    assert model.seen("tool")[-1].content == "Done alone."


def cast(parent, child):
    async def turn(request):
        turns = parent if request.messages[1].content == "go" else child
        made = turns[min(sum(each.role == "assistant" for each in request.messages), len(turns) - 1)]
        return await made(request) if callable(made) else made

    return Model(*[turn] * 20)


OPTIONS = {"tools": Tools(ask_briefly), "allow": ["ask_briefly"], "dialect": "task"}


async def waits_for(chat):
    return {each.kind for each in (await chat.status()).waits}


@pytest.mark.parametrize("restart", [False, True], ids=["given up", "not repeated"])
@virtual_time
async def test_the_status_names_no_question_whose_call_has_ended(system, restart):
    model = cast([task(), after(50, wait("worker-1")), "ok"], [call("ask_briefly"), after(100, "Done.")])
    async with Lives(system, model, "crash", agents=[WORKER], **OPTIONS) as lives:
        lives.chat.run("go")
        await asyncio.sleep(2)
        assert "parent" in await waits_for(lives.chat)
        if restart:
            (await lives.restart()).resume()
        await asyncio.sleep(20)
        assert await waits_for(lives.chat) == {"child"}


@virtual_time
async def test_no_crash_leaves_such_a_question_in_the_status(system):
    model = cast([task(), after(50, wait("worker-1")), "ok"], [call("ask_briefly"), after(100, "Done.")])
    async with Lives(system, model, "crash", agents=[WORKER], **OPTIONS) as lives:
        lives.chat.run("go")
        await asyncio.sleep(20)
        whole = lives.store
        for writes in range(1, len(whole.batches)):
            lives.store = whole.after_writes(writes)
            (await lives.restart()).resume()
            await asyncio.sleep(20)
            assert await waits_for(lives.chat) == {"child"}, writes


@pytest.mark.parametrize("patience", [3, 60], ids=["child stopped", "tool given up"])
@virtual_time
async def test_a_person_is_no_longer_asked_what_code_passed_on(system, patience):
    async def lead(run, prompt):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await run.delegate("worker", "job")
        await asyncio.sleep(100)

    async def person(request):
        await asyncio.Event().wait()

    model = cast([], [call("ask_briefly"), after(100, "Done.")])
    options = led_by(lead) | OPTIONS | {"on_permission": person}
    async with service(model, system, **options) as host, host.conversation(id="c") as chat:
        chat.run("go")
        await asyncio.sleep(2)
        assert len(await chat.prompts()) == 1
        await asyncio.sleep(20)
        assert await chat.prompts() == []
