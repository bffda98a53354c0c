"""pydantic-ai: each agent's messages are written once, when it ends."""

import streamed  # isort: skip

from contextlib import asynccontextmanager

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


async def discard(context, events):
    """With a handler, a run streams."""
    async for _ in events:
        pass


@asynccontextmanager
async def contestant(url, folder):
    async def run(agent, prompt):
        result = await agent.run(prompt, event_stream_handler=discard)
        streamed.save(folder, result.all_messages_json())
        return result.output

    async def task(prompt: str) -> str:
        """Does one job."""
        return await run(worker, prompt)

    async with streamed.sdk_client(url) as client:
        model = OpenAIChatModel("model", provider=OpenAIProvider(openai_client=client))
        worker = Agent(model, name="worker", instructions=streamed.INSTRUCTIONS, tools=[streamed.look_up])
        parent = Agent(model, name="parent", tools=[task])
        yield lambda prompt: run(parent, prompt)


if __name__ == "__main__":
    streamed.main(contestant, "task", "prompt")
