"""autogen: each agent's `save_state` is written once, when it ends."""

import streamed  # isort: skip

import json
from contextlib import asynccontextmanager

from autogen_agentchat.agents import AssistantAgent
from autogen_core.tools import FunctionTool
from autogen_ext.models.openai import OpenAIChatCompletionClient
from openai import DefaultAioHttpClient
from peer_autogen import Scripted


@asynccontextmanager
async def contestant(url, folder):
    model = OpenAIChatCompletionClient(
        model="model",
        base_url=url,
        api_key=streamed.KEY,
        model_info=Scripted.model_info,
        http_client=DefaultAioHttpClient(trust_env=False),
    )

    async def run(tool, prompt):
        agent = AssistantAgent(
            "agent",
            model,
            system_message=streamed.INSTRUCTIONS,
            tools=[tool],
            max_tool_iterations=10,
            model_client_stream=True,
        )
        result = await agent.run(task=prompt)
        streamed.save(folder, json.dumps(await agent.save_state(), default=str).encode())
        return result.messages[-1].content

    async def task(prompt: str) -> str:
        return await run(look_up, prompt)

    look_up = FunctionTool(streamed.look_up, streamed.look_up.__doc__)
    delegate = FunctionTool(task, streamed.DESCRIPTION)
    yield lambda prompt: run(delegate, prompt)
    await model.close()


if __name__ == "__main__":
    streamed.main(contestant, "task", "prompt")
