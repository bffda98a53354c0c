"""pydantic-ai on DBOS, with SQLite or PostgreSQL. A conversation is a workflow, and so is each child."""

import workload  # isort: skip

from contextlib import asynccontextmanager

from coded_dbos import launched
from dbos import DBOS
from peer_pydantic_ai import scripted
from pydantic_ai import Agent
from pydantic_ai.durable_exec.dbos import DBOSDurability


@asynccontextmanager
async def contestant(parent, child, place):
    @DBOS.workflow()
    async def job(prompt: str) -> str:
        return (await worker.run(prompt)).output

    async def task(prompt: str) -> str:
        """Does one job."""
        return await job(prompt)

    @DBOS.workflow()
    async def conversation() -> str:
        return (await agent.run("go")).output

    worker = Agent(scripted(child), name="worker", capabilities=[DBOSDurability()])
    agent = Agent(scripted(parent), name="parent", tools=[task], capabilities=[DBOSDurability()])
    async with launched(place):
        yield conversation


if __name__ == "__main__":
    workload.main_durable(contestant)
