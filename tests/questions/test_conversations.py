"""Whole conversations, with real loops on both sides."""

import asyncio
import re

import pytest

from retinue import AgentLoop, Budget, Child, CompletionBus, Tools, ask_parent
from retinue.testing import Scripted

from support.family import asker, last_message
from support.harness import (
    Model,
    answer,
    call,
    everywhere,
    start,
    subagents,
    task,
    virtual_time,
    wait,
)


def attentive(*prompts, background):
    """A parent that delegates, answers each question that it reads in full, and collects the results."""
    answered = set()

    async def turn(request):
        if not any(message.tool_calls for message in request.messages):
            return [task(prompt) for prompt in prompts]
        text = "\n".join(message.content for message in request.messages)
        asked = dict(re.findall(r"(worker-\d+) asks.*\n(.*)", text))
        calls = [
            answer(agent_id, f"yes to {asked[agent_id]}") for agent_id in asked if agent_id not in answered
        ]
        answered.update(asked)
        heard = sorted(set(re.findall(r"I heard: (.*)", text)))
        if not background and len(heard) < len(prompts):
            calls += [wait(agent_id) for agent_id in sorted(set(re.findall(r"worker-\d+", text)))]
        return calls or "; ".join(heard) or "Waiting."

    return Scripted(turn)


@pytest.mark.guarantee("question.answer")
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("count", [2, 16])
@everywhere
async def test_children_asking_at_once_each_get_their_own_answer(system, background, count):
    prompts = [f"question {number:02}" for number in range(count)]
    provider = subagents(system, asker, background=background, max_live=count)
    loop = AgentLoop(
        [attentive(*prompts, background=background)], provider=provider, bus=CompletionBus(system)
    )
    result = await loop.run("go").result
    assert result.text == "; ".join(f"yes to {prompt}" for prompt in prompts)
    assert not any(message.is_error for message in loop.messages)


@pytest.mark.guarantee("provider.shared")
@pytest.mark.parametrize("background", [False, True])
@everywhere
async def test_a_grandchild_asks_its_own_parent_and_the_root_never_hears_it(system, background):
    def loop_of(model):
        return AgentLoop([model], provider=provider, bus=CompletionBus(system))

    def spawn(spec):
        if spec.prompt == "lead":
            return Child(loop_of(attentive("Which colour?", background=background)).run("lead"))
        return asker(spec)

    provider = subagents(system, spawn, background=background)
    root = loop_of(Model(task("lead")))
    await root.run("go").result
    text = "\n".join(message.content for message in root.messages)
    assert text.count("yes to Which colour?") == 1
    assert "interim" not in text and "asks" not in text


@pytest.mark.guarantee("question.wave")
@everywhere
async def test_a_child_can_pass_its_own_childs_question_up_and_the_answer_down(system):
    def spawn(spec):
        if spec.prompt != "lead":
            return asker(spec)
        pass_down = lambda request: [answer("worker-2", last_message(request)), wait("worker-2")]  # noqa: E731
        return Child(
            start(provider, task("Which?"), call("ask_parent", question="Which?"), pass_down, last_message)
        )

    provider = subagents(system, spawn, inner=Tools(ask_parent))
    run = start(provider, task("lead"), [answer("worker-1", "Blue."), wait("worker-1")], last_message)
    assert (await run.result).text == "I heard: Blue."


@pytest.mark.guarantee("question.post")
@everywhere
async def test_a_declined_child_is_told_why_and_to_go_on(system):
    decline = answer("worker-1", decline=True, reason="That is your call.")
    result = await start(
        subagents(system, asker), task("Which?"), [decline, wait("worker-1")], last_message
    ).result
    assert "declined" in result.text and "That is your call." in result.text and "Go on" in result.text


@pytest.mark.guarantee("loop.limits")
@virtual_time
async def test_waiting_for_an_answer_uses_neither_the_tools_deadline_nor_working_time(system):
    def spawn(spec):
        turns = call("ask_parent", question="Which?"), last_message
        return Child(start(Tools(ask_parent), *turns, tool_timeout=5, budget=Budget(max_seconds=10)))

    async def slow_answer(request):
        await asyncio.sleep(100)
        return [answer("worker-1", "Blue."), wait("worker-1")]

    assert (await start(subagents(system, spawn), task(), slow_answer, last_message).result).text == "Blue."


@pytest.mark.guarantee("question.blunt")
@everywhere
async def test_a_model_that_only_ever_waits_runs_out_of_rounds_and_strands_nobody(system):
    provider = subagents(system, asker)
    run = start(provider, task("Which?"), *[wait("worker-1")] * 10, max_rounds=5)
    assert (await run.result).reason == "max-rounds"
    await run.drained
    assert (await provider.owned_count(), await provider.pending_questions()) == (0, [])
