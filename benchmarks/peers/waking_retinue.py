"""Retinue: a tool has returned `Later`, so its conversation is asleep, and a wake reads it from the store."""

import waking  # isort: skip

import asyncio
from contextlib import asynccontextmanager

from retinue import Host, Later, Tools, current_run
from retinue.protocol import ToolCall
from retinue.stores import PostgresStore
from retinue.testing import Scripted


@asynccontextmanager
async def contestant(model, place):
    keys = {}

    async def wait() -> Later:
        """Wait for a result."""
        keys[current_run().conversation_id] = current_run().call_key
        return Later()

    async def respond(request):
        last = request.messages[-1]
        return await model(last.content) if last.role == "tool" else [ToolCall("call", "wait")]

    async def start(ids):
        for id in ids:
            async with host.conversation(id=id, keep_running=True) as chat:
                chat.send("go")
        while len(await host.conversations(state="waiting", limit=1000)) < len(ids):
            await asyncio.sleep(0.1)
        await asyncio.sleep(1)  # until the last has left memory

    async def wake(id, text):
        async with host.conversation(id=id, keep_running=True) as chat:
            assert await chat.settle(keys.pop(id), text)

    async def finish():
        while await host.unfinished():
            await asyncio.sleep(0.01)

    store = PostgresStore(place)
    async with Host(
        Scripted(respond), store=store, workspace=False, tools=Tools(wait), allow=["wait"], worker=True
    ) as host:
        yield start, wake, finish
    store.close()


if __name__ == "__main__":
    waking.main(contestant)
