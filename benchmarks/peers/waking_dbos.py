"""DBOS alone: a workflow waits in `recv`. Its open-source edition keeps it in memory meanwhile."""

import waking  # isort: skip

import asyncio
from contextlib import asynccontextmanager

from coded_dbos import launched
from dbos import DBOS, SetWorkflowID


@asynccontextmanager
async def contestant(model, place):
    handles = []

    @DBOS.step()
    async def ask(text: str) -> str:
        return await model(text)

    @DBOS.workflow()
    async def job() -> str:
        return await ask(await DBOS.recv_async(timeout_seconds=3600))

    async def start(ids):
        for id in ids:
            with SetWorkflowID(id):
                handles.append(await DBOS.start_workflow_async(job))
        await asyncio.sleep(1)  # it has no state for a workflow that waits

    async def finish():
        while handles:
            assert await handles.pop().get_result() == "done"

    async with launched(place):
        yield start, DBOS.send_async, finish


if __name__ == "__main__":
    waking.main(contestant)
