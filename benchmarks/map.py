"""`run.map` over many items on SQLite: CPU and memory for each child, and the time that a resume takes.

    python benchmarks/map.py 100000

The job is suspended at 90%. A new process then resumes it, and times its first request to the model.
Memory is what is resident, in MiB: the results that `map` has collected so far, and the rest.
"""

import asyncio
import gc
import json
import subprocess
import sys
import tempfile
import time

import psutil

from retinue import AgentType, Host
from retinue.protocol import RunResult
from retinue.stores import FileStore
from retinue.testing import Scripted

SAMPLE = 20


def size_of(results: list) -> int:
    """The bytes that Python has allocated for them and all that they hold, each object once."""
    sizes, pending = {}, list(results)
    while pending:
        if id(each := pending.pop()) not in sizes:
            sizes[id(each)] = -(-sys.getsizeof(each) // 16) * 16
            pending += [getattr(each, field) for field in getattr(each, "__struct_fields__", ())]
    return sum(sizes.values())


def memory() -> dict:
    gc.collect()
    resident = psutil.Process().memory_info().rss
    lists = (each for each in gc.get_objects() if type(each) is list and each and type(each[0]) is RunResult)
    results = max(lists, key=len)
    # The difference of two samples leaves out what all results share.
    each = (size_of(results[: 2 * SAMPLE]) - size_of(results[:SAMPLE])) / SAMPLE
    held = each * len(results) + sys.getsizeof(results)
    return {"results": round(held / 2**20, 1), "rest": round((resident - held) / 2**20, 1)}


def host_of(folder: str, items: int, model) -> Host:
    async def job(run, prompt):
        results = await run.map("worker", (f"item {number}" for number in range(items)))
        return str(sum(each.text == f"did item {number}" for number, each in enumerate(results)))

    agents = [AgentType("worker", "Does one job."), AgentType("job", "Maps.", code=job)]
    return Host(Scripted(model), store=FileStore(folder), workspace=False, agents=agents, main_agent="job")


async def first_life(folder: str, items: int) -> dict:
    asked, mib, stop = 0, {}, asyncio.Event()

    async def model(request):
        nonlocal asked
        asked += 1
        if asked in (items // 10, items // 2):
            mib[asked] = memory()
        if asked > items * 9 // 10:
            stop.set()
            await asyncio.Event().wait()
        return f"did {request.messages[-1].content}"

    async with host_of(folder, items, model) as host, host.conversation(id="job") as chat:
        began = time.process_time()
        chat.run("go")
        await stop.wait()
        cpu = time.process_time() - began
        mib[asked] = memory()
    return {"cpu_ms_each": round(1000 * cpu / asked, 2), "mib_at_child": mib}


async def second_life(folder: str, items: int) -> dict:
    began, figures, asked = time.monotonic(), {}, 0

    async def model(request):
        nonlocal asked
        if (asked := asked + 1) == 1:
            figures.update(seconds_to_first_request=round(time.monotonic() - began, 2), mib=memory())
        return f"did {request.messages[-1].content}"

    async with host_of(folder, items, model) as host, host.conversation(id="job") as chat:
        result = await chat.resume().result
    assert result.text == str(items), result
    return figures | {"requests_after": asked}


if __name__ == "__main__":
    items = int(sys.argv[1])
    if sys.argv[2:]:
        print(json.dumps(asyncio.run(second_life(sys.argv[2], items))))
    else:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps({"items": items} | asyncio.run(first_life(folder, items))), flush=True)
            subprocess.run([sys.executable, __file__, str(items), folder], check=True)
