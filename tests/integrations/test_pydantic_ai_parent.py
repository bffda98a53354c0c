import asyncio

import pytest
from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.exceptions import UsageLimitExceeded
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage, UsageLimits

from retinue import AgentType, Budget, Child, Run, Subagents, System
from retinue.integrations.pydantic_ai import ProviderToolset, start
from retinue.protocol import Spent

both_ways = pytest.mark.parametrize("way", ["agent.run", "start"])


def task(prompt):
    return "task", {"agent-type": "w", "prompt": prompt}


class Parent:
    """Makes each turn's calls, then ends. `seen` has the tool results of each turn."""

    def __init__(self, system, child, *turns):
        def spawn(spec):
            self.children.append(Run.start(lambda run: child(run, spec.prompt)))
            return Child(self.children[-1])

        self.turns, self.seen, self.children = list(turns), [], []
        subagents = Subagents(system, types=[AgentType("w", "Works.")], spawn=spawn)
        self.agent = Agent(FunctionModel(self.model), toolsets=[ProviderToolset(subagents)])

    async def model(self, messages, info):
        assert [tool.name for tool in info.function_tools] == ["task", "task_answer", "task_wait"]
        self.seen.append([part for part in messages[-1].parts if part.part_kind == "tool-return"])
        parts = [ToolCallPart(*call) for call in self.turns.pop(0)] if self.turns else [TextPart("done")]
        return ModelResponse(parts, usage=RequestUsage(input_tokens=1, output_tokens=1))

    async def tokens(self, way):
        if way == "start":
            return (await start(self.agent, "Go").result).spent.total_tokens
        return (await self.agent.run("Go")).usage.total_tokens


@both_ways
async def test_calls_run_side_by_side_and_their_spend_is_the_parent_s(way):
    everyone = asyncio.Barrier(3)

    async def child(run, prompt):
        await everyone.wait()
        run.add_spend(Spent(input_tokens=100, cost=0.25))
        return prompt.upper()

    async with System() as system:
        parent = Parent(system, child, [task("a"), task("b"), task("c"), ("task", {"prompt": "d"})])
        assert await parent.tokens(way) == 304
    assert [part.content for part in parent.seen[1][:3]] == ["A", "B", "C"]
    assert [part.outcome for part in parent.seen[1]] == ["success"] * 3 + ["failed"]


@both_ways
async def test_a_question_is_answered_even_after_the_wait_in_the_same_turn(way):
    async def child(run, prompt):
        return (await run.ask_parent("Which branch?")).content["answer"]

    who = {"agent-id": "w-1"}
    async with System() as system:
        parent = Parent(
            system, child, [task("a")], [("task_wait", who), ("task_answer", {**who, "answer": "main"})]
        )
        await parent.tokens(way)
    assert "Which branch?" in parent.seen[1][0].content
    assert parent.seen[2][0].content == "main"


@both_ways
async def test_a_parent_that_ends_stops_the_child_that_it_left(way):
    async def child(run, prompt):
        await run.ask_parent("Anyone?")
        await asyncio.Event().wait()

    async with System() as system:
        parent = Parent(system, child, [task("a")])
        await parent.tokens(way)
        assert (await parent.children[0].result).outcome == "cancelled"


@both_ways
async def test_a_cancel_stops_the_children(way):
    everyone = asyncio.Barrier(3)

    async def child(run, prompt):
        await everyone.wait()
        await asyncio.Event().wait()

    async with System() as system:
        parent = Parent(system, child, [task("a"), task("b")])
        running = start(parent.agent, "Go") if way == "start" else asyncio.create_task(parent.agent.run("Go"))
        await everyone.wait()
        running.cancel()
        assert [(await run.result).outcome for run in parent.children] == ["cancelled"] * 2


async def test_either_kind_of_limit_sees_the_children():
    async def child(run, prompt):
        run.add_spend(Spent(input_tokens=100))

    async with System() as system:
        with pytest.raises(UsageLimitExceeded):
            limits = UsageLimits(total_tokens_limit=50)
            await Parent(system, child, [task("a")]).agent.run("Go", usage_limits=limits)
        run = start(Parent(system, child, [task("a")]).agent, "Go", budget=Budget(max_total_tokens=50))
        assert (await run.result).reason == "budget-exhausted"
