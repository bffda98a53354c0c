"""DBOS alone: a workflow gathers a child workflow for each job, in which the model is one step."""

import workload  # isort: skip

import asyncio
import functools
from contextlib import asynccontextmanager

from dbos import DBOS


@asynccontextmanager
async def launched(place):
    database = place if workload.is_postgres(place) else f"sqlite:///{place}/state.db"
    DBOS(config={"name": "benchmark", "system_database_url": database, "log_level": "ERROR"})
    DBOS.launch()
    try:
        yield
    finally:
        DBOS.destroy()


@asynccontextmanager
async def contestant(parent, child, place, *, as_steps=False):
    @DBOS.step()
    async def ask(prompt: str) -> str:
        return await child(prompt, [])

    @DBOS.workflow()
    async def job(prompt: str) -> str:
        return await ask(prompt)

    @DBOS.workflow()
    async def fan_out(prompt: str) -> str:
        start = ask if as_steps else job
        return await parent(
            prompt, await asyncio.gather(*(start(c.prompt) for c in await parent(prompt, [])))
        )

    async with launched(place):
        yield functools.partial(fan_out, "go")


if __name__ == "__main__":
    workload.main_durable(contestant)
