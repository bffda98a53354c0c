"""`run.map` over many items on SQLite: CPU and memory for each child, and the time that a resume takes.

    python benchmarks/map.py 100000

The job is suspended at 90%. A new process then resumes it, and times its first request to the model.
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
from retinue.stores import FileStore
from retinue.testing import Scripted


def resident_mib() -> float:
    gc.collect()
    return round(psutil.Process().memory_info().rss / 2**20, 1)


def host_of(folder: str, items: int, model) -> Host:
    async def job(run, prompt):
        results = await run.map("worker", (f"item {number}" for number in range(items)))
        return str(sum(each.text == f"did item {number}" for number, each in enumerate(results)))

    agents = [AgentType("worker", "Does one job."), AgentType("job", "Maps.", code=job)]
    return Host(Scripted(model), store=FileStore(folder), workspace=False, agents=agents, main_agent="job")


async def first_life(folder: str, items: int) -> dict:
    asked, memory, stop = 0, {}, asyncio.Event()

    async def model(request):
        nonlocal asked
        asked += 1
        if asked in (items // 10, items // 2):
            memory[asked] = resident_mib()
        if asked > items * 9 // 10:
            stop.set()
            await asyncio.Event().wait()
        return f"did {request.messages[-1].content}"

    async with host_of(folder, items, model) as host, host.conversation(id="job") as chat:
        began = time.process_time()
        chat.run("go")
        await stop.wait()
        cpu = time.process_time() - began
        memory[asked] = resident_mib()
    return {"cpu_ms_each": round(1000 * cpu / asked, 2), "mib_at_child": memory}


async def second_life(folder: str, items: int) -> dict:
    began, times = time.monotonic(), []

    async def model(request):
        times.append(time.monotonic())
        return f"did {request.messages[-1].content}"

    async with host_of(folder, items, model) as host, host.conversation(id="job") as chat:
        result = await chat.resume().result
    assert result.text == str(items), result
    return {"seconds_to_first_request": round(times[0] - began, 2), "requests_after": len(times)}


if __name__ == "__main__":
    items = int(sys.argv[1])
    if sys.argv[2:]:
        print(json.dumps(asyncio.run(second_life(sys.argv[2], items))))
    else:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps({"items": items} | asyncio.run(first_life(folder, items))), flush=True)
            subprocess.run([sys.executable, __file__, str(items), folder], check=True)
