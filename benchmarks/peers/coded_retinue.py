"""Retinue: a coded agent maps over the jobs, on a `FileStore` that syncs or on a `PostgresStore`."""

import workload  # isort: skip

from contextlib import asynccontextmanager

from peer_retinue import scripted

from retinue import AgentType, Host
from retinue.stores import FileStore, PostgresStore


@asynccontextmanager
async def contestant(parent, child, place):
    async def fan_out(run, prompt):
        results = await run.map("worker", [call.prompt for call in await parent(prompt, [])])
        return await parent(prompt, [each.text for each in results])

    store = PostgresStore(place) if workload.is_postgres(place) else FileStore(place, sync=True)
    agents = [AgentType("worker", "Does one job."), AgentType("main", "Fans out.", code=fan_out)]
    host = Host(
        scripted(child), store=store, workspace=False, agents=agents, main_agent="main", max_live=10**6
    )

    async def run():
        async with host.conversation() as chat:
            return (await chat.run("go").result).text

    async with host:
        yield run
    store.close()


if __name__ == "__main__":
    workload.main_durable(contestant)
