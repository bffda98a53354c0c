"""Retinue: a `Host` on a `FileStore` that syncs, or on a `PostgresStore`."""

import workload  # isort: skip

from contextlib import asynccontextmanager

from peer_retinue import scripted

from retinue import AgentType, Budget, Host
from retinue.stores import FileStore, PostgresStore


@asynccontextmanager
async def contestant(parent, child, place):
    store = PostgresStore(place) if workload.is_postgres(place) else FileStore(place, sync=True)
    worker = AgentType("worker", "Does one job.", instructions="Do the job.", model=scripted(child))
    model = scripted(parent)
    host = Host(
        model,
        store=store,
        workspace=False,
        agents=[worker],
        dialect="task",
        max_live=10**6,
        budget=Budget(max_agents=10**9),
    )

    async def run():
        async with host.conversation() as chat:
            return (await chat.run("go").result).text

    async with host:
        yield run
    store.close()


if __name__ == "__main__":
    workload.main_durable(contestant)
