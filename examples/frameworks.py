"""A Pydantic AI parent delegates to agents of three frameworks at once. Every model is a fake.

Needs, in a clone: pip install '.[pydantic-ai,openai-agents,langgraph]'
"""

import asyncio
import os

import agents
import pydantic_ai
from agents.testing import ScriptedModel, assistant_message
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langgraph.graph import START, MessagesState, StateGraph
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

from retinue import AgentType, Budget, Child, SpawnSpec, Subagents, System
from retinue.integrations import langgraph, openai_agents
from retinue.integrations.pydantic_ai import ProviderToolset, start

# Nothing here should report to anyone.
os.environ.update(
    DO_NOT_TRACK="1",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    PYDANTIC_AI_NO_BANNER="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)
agents.set_tracing_disabled(True)

reviewer = pydantic_ai.Agent(TestModel(custom_output_text="The change is sound."))
tester = agents.Agent("tester", model=ScriptedModel([[assistant_message("The tests pass.")]]))
writer_model = GenericFakeChatModel(messages=iter(["The notes are written."]))
writer = (
    StateGraph(MessagesState)
    .add_node("write", lambda state: {"messages": [writer_model.invoke(state["messages"])]})
    .add_edge(START, "write")
    .compile()
)
TYPES = [
    AgentType("reviewer", "Reviews a change."),
    AgentType("tester", "Runs the tests."),
    AgentType("writer", "Writes release notes."),
]


def spawn(spec: SpawnSpec) -> Child:
    if spec.type.name == "reviewer":
        return Child(start(reviewer, spec.prompt))
    if spec.type.name == "tester":
        return Child(openai_agents.start(tester, spec.prompt))
    return Child(langgraph.start(writer, spec.prompt))


async def lead_model(messages: list[pydantic_ai.ModelMessage], info: object) -> pydantic_ai.ModelResponse:
    if answers := [part.content for part in messages[-1].parts if part.part_kind == "tool-return"]:
        return pydantic_ai.ModelResponse([pydantic_ai.TextPart(" ".join(answers))])
    tasks = [{"agent-type": kind.name, "prompt": "Do your part of release 2."} for kind in TYPES]
    return pydantic_ai.ModelResponse([pydantic_ai.ToolCallPart("task", task) for task in tasks])


async def main() -> None:
    async with System() as system:
        subagents = Subagents(system, types=TYPES, spawn=spawn)
        lead = pydantic_ai.Agent(FunctionModel(lead_model), toolsets=[ProviderToolset(subagents)])
        result = await start(lead, "Prepare release 2.", budget=Budget(max_total_tokens=10_000)).result
    print(result.text, result.spent, sep="\n")
    assert result.text == "The change is sound. The tests pass. The notes are written."


if __name__ == "__main__":
    asyncio.run(main())
