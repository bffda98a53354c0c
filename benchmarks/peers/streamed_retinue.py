"""Retinue: a `Host` with a `FileStore` that syncs. It stores every step of every agent, and the events."""

import streamed  # isort: skip

from contextlib import asynccontextmanager

from retinue import AgentType, Budget, Host
from retinue.backends import OpenAI
from retinue.stores import FileStore


@asynccontextmanager
async def contestant(url, folder):
    worker = AgentType(
        "worker", streamed.DESCRIPTION, instructions=streamed.INSTRUCTIONS, tools=[streamed.look_up]
    )
    model, store = OpenAI("model", base_url=url, api_key=streamed.KEY), FileStore(folder, sync=True)
    host = Host(
        model,
        store=store,
        workspace=False,
        agents=[worker],
        allow=["look_up"],
        max_live=1000,
        budget=Budget(max_agents=10**9),
    )

    async def converse(prompt):
        async with host.conversation() as chat:
            return (await chat.run(prompt).result).text

    async with host:
        yield converse
    await model.aclose()


if __name__ == "__main__":
    streamed.main(contestant, "agent", "prompt", subagent_type="worker", description="A job")
