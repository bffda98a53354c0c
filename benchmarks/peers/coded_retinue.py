"""Retinue: a coded agent maps over the jobs, on a `FileStore` that syncs or on a `PostgresStore`."""

import workload  # isort: skip


from durable_retinue import hosted
from peer_retinue import scripted

from retinue import AgentType


def contestant(parent, child, place):
    async def fan_out(run, prompt):
        results = await run.map("worker", [call.prompt for call in await parent(prompt, [])])
        return await parent(prompt, [each.text for each in results])

    agents = [AgentType("worker", "Does one job."), AgentType("main", "Fans out.", code=fan_out)]
    return hosted(scripted(child), place, agents=agents, main_agent="main")


if __name__ == "__main__":
    workload.main_durable(contestant)
