"""Very many children or conversations at once. One case to a process, since memory is the process's peak."""

import argparse
import asyncio
import gc
import json
import resource
import statistics
import sys
import tempfile
import threading
import time

import psutil
from targets import TYPES, fan_out, jobs

from retinue import Budget, Host, System
from retinue.protocol.limits import MAX_CALLS_IN_REPLY
from retinue.stores import FileStore
from retinue.testing import Scripted

CHILDREN_EACH = 3


class Crowd:
    """A model that answers nobody until `size` children are waiting on it and `leave` is set."""

    def __init__(self, size):
        self.missing, self.full, self.leave = size, asyncio.Event(), asyncio.Event()

    async def answer(self, request):
        self.missing -= 1
        if not self.missing:
            self.full.set()
        await self.leave.wait()
        return f"answer to {request.messages[-1].content}"


def host_of(crowd, children, store):
    async def model(request):
        if request.messages[-1].content.startswith("job "):
            return await crowd.answer(request)
        answers = [message.content for message in request.messages if message.role == "tool"]
        assert answers in ([], [f"answer to job {i}" for i in range(children)])
        return "done" if answers else jobs(children)

    return Host(
        Scripted(model),
        store=store,
        workspace=False,
        agents=TYPES,
        dialect="task",
        max_live=children,
        budget=Budget(max_agents=10**9),
    )


def resident():
    return psutil.Process().memory_info().rss


async def while_all_wait(crowd, work):
    count, before, task = crowd.missing, resident(), asyncio.create_task(work)
    await asyncio.wait([task, asyncio.create_task(crowd.full.wait())], return_when=asyncio.FIRST_COMPLETED)
    await asyncio.sleep(2)  # a store's threads end once they are idle
    threads, waiting = threading.active_count(), resident()
    crowd.leave.set()
    await task
    assert crowd.missing == 0
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "children": count,
        "mib_while_waiting": round(waiting / 2**20),
        "kib_each": round((waiting - before) / count / 2**10, 1),
        "threads": threads,
        "peak_mib": round(peak / 2**20),
    }


async def live(count=100_000):
    """Under several parents, since one reply may have only so many calls."""

    async def fan_outs(system):
        sizes = [min(MAX_CALLS_IN_REPLY, count - first) for first in range(0, count, MAX_CALLS_IN_REPLY)]
        await asyncio.gather(*(fan_out(system, size, Scripted(crowd.answer)) for size in sizes))

    crowd = Crowd(count)
    async with System() as system:
        return await while_all_wait(crowd, fan_outs(system))


async def live_in_host(count=10_000):
    async def converse():
        async with host_of(crowd, count, FileStore(folder, sync=False)) as host:
            assert (await host.run("go").result).text == "done"

    crowd = Crowd(count)
    with tempfile.TemporaryDirectory() as folder:
        return await while_all_wait(crowd, converse())


async def resume(count=1000):
    """A new host on the files of one that was closed while all the children waited on their model."""

    async def leave_unfinished():
        crowd = Crowd(count * CHILDREN_EACH)
        async with host_of(crowd, CHILDREN_EACH, FileStore(folder, sync=False)) as host:
            for number in range(count):
                host.conversation(id=f"ticket-{number}").run("go")
            await crowd.full.wait()

    with tempfile.TemporaryDirectory() as folder:
        await leave_unfinished()
        gc.collect()  # a new process would not have the old host's garbage
        crowd, began = Crowd(count * CHILDREN_EACH), time.perf_counter()
        async with host_of(crowd, CHILDREN_EACH, FileStore(folder, sync=False)) as host:
            runs = await host.resume_all()
            assert len(runs) == count
            await crowd.full.wait()
            working = time.perf_counter() - began
            crowd.leave.set()
            assert [(await run.result).text for run in runs] == ["done"] * count
            answered = time.perf_counter() - began
    return {"seconds_until_all_ask_again": round(working, 2), "seconds_until_answered": round(answered, 2)}


async def poll(count=5000):
    """What `resume_all` costs when there is nothing to resume, at a tenth of `count` and at all of it."""

    async def model(request):
        return "done"

    figures, finished = {}, 0
    with tempfile.TemporaryDirectory() as folder:
        async with Host(Scripted(model), store=FileStore(folder, sync=False), workspace=False) as host:
            for size in (count // 10, count):
                for _ in range(finished, size):
                    await host.run("go").result
                finished, times = size, []
                for _ in range(51):
                    began = time.perf_counter()
                    assert not await host.resume_all()
                    times.append(time.perf_counter() - began)
                figures[f"ms_at_{size}"] = round(statistics.median(times) * 1000, 2)
    return figures


if __name__ == "__main__":
    cases = {case.__name__: case for case in (live, live_in_host, resume, poll)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=list(cases))
    parser.add_argument("count", type=int, nargs="?", help="of children, or of conversations")
    args = parser.parse_args()
    figures = asyncio.run(cases[args.case](*[args.count] if args.count else []))
    print(json.dumps({"case": args.case, **figures}))
