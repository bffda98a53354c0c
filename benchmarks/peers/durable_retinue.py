"""Retinue: a `Host` on a `FileStore` that syncs, or on a `PostgresStore`."""

import workload  # isort: skip

from contextlib import asynccontextmanager

from peer_retinue import scripted

from retinue import AgentType, Budget, Host
from retinue.stores import FileStore, PostgresStore


@asynccontextmanager
async def hosted(model, place, **options):
    """Gives the function that makes one run, in a new conversation."""
    store = PostgresStore(place) if workload.is_postgres(place) else FileStore(place, sync=True)
    host = Host(model, store=store, workspace=False, max_live=10**6, **options)

    async def run():
        async with host.conversation() as chat:
            return (await chat.run("go").result).text

    async with host:
        yield run
    store.close()


def contestant(parent, child, place):
    worker = AgentType("worker", "Does one job.", instructions="Do the job.", model=scripted(child))
    return hosted(scripted(parent), place, agents=[worker], dialect="task", budget=Budget(max_agents=10**9))


if __name__ == "__main__":
    workload.main_durable(contestant)
