"""One replica of a service on PostgreSQL, as a process: it starts its own conversations and adopts orphans.

Each conversation's child has `STEPS` effects. Each child waits before one of its requests, a different one
from conversation to conversation, until a line comes on the standard input.
"""

import asyncio
import contextlib
import sys
import time
from pathlib import Path

from retinue import AgentType, Host, Tools, TranscriptError
from retinue.stores import PostgresStore
from retinue.testing import Scripted

from support.mixed_run import Witness, call, job_of

CONVERSATIONS = 100  # for each replica
STEPS = 3


async def main(name, dsn, folder):
    witness, go_on = Witness(Path(folder, name)), asyncio.Event()

    def read_line():
        sys.stdin.readline()
        asyncio.get_running_loop().remove_reader(sys.stdin)
        go_on.set()

    async def effect(what: str) -> str:
        """Does something that must not be done twice."""
        witness.note("effect", what)
        await asyncio.sleep(0.01)
        return "Done."

    async def model(request):
        id, step = request.messages[1].content, sum(m.role == "assistant" for m in request.messages)
        witness.note("request", id)
        if job_of(request.messages) == "root":
            delegate = call("agent", description="job", prompt=id, subagent_type="worker")
            return request.messages[-1].content.partition("\n")[0] if step else [delegate]
        if step == (number := int(id.partition("-")[2])) % (STEPS + 1):
            witness.note("waiting", id)
            await go_on.wait()
            await asyncio.sleep(number / 50)  # so that at any moment they are at different stages
        return [call("effect", what=f"{id}/{step}")] if step < STEPS else f"ANSWER[{id}]"

    def watch(run):
        run.drained.add_done_callback(
            lambda _: witness.note("ended", run.result.get().reason or run.result.get().outcome)
        )

    asyncio.get_running_loop().add_reader(sys.stdin, read_line)
    agents = [AgentType("worker", "Does a job.", instructions="JOB[worker]")]
    options = {"workspace": False, "agents": agents, "tools": Tools(effect), "allow": ["effect"]}
    async with Host(Scripted(model), store=PostgresStore(dsn), **options) as host:

        async def start(id):
            async with host.conversation(id=id, keep_running=True) as chat:
                watch(chat.send(id))

        await asyncio.gather(*(start(f"{name}-{number}") for number in range(CONVERSATIONS)))
        while True:
            with contextlib.suppress(TranscriptError):
                for run in await host.resume_all():
                    witness.note("adopted", str(time.time()))
                    watch(run)
            await asyncio.sleep(1)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
