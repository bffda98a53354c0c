"""Generated programs that gather and race their steps, against sleeps and a crash at any write."""

import asyncio
import itertools
import random
import zlib

import pytest

from retinue import Later, Tools, current_run
from retinue.testing import Scripted

from support.coded import led_by, texts
from support.harness import virtual_time
from support.restarts import Disk
from support.tenants import service

STEPS = ("own child", "keyed child", "common child", "map", "count", "nap")
FORMS = ("in turn", "gather", "as they come", "race", "race and wait")


def program(chance, depth):
    if depth == 0:
        return chance.choice(STEPS), chance.random()
    return chance.choice(FORMS), [
        program(chance, chance.randrange(depth)) for _ in range(chance.randint(2, 3))
    ]


async def step(run, kind, number, known):
    """What a step asks for depends on all that its branch has been given."""
    prompt = f"{number} {zlib.crc32(known.encode())}"
    if kind == "map":
        return texts(await run.map("worker", [prompt, "common", "common"], limit=1 + (number > 0.5)))
    if kind in ("count", "nap"):
        return (await run.call(kind)).content
    key = prompt if kind == "keyed child" else None
    return (await run.delegate("worker", "common" if kind == "common child" else prompt, key=key)).text


async def play(run, kind, parts, known=""):
    if kind in STEPS:
        return await step(run, kind, parts, known)
    if kind == "in turn":
        for part in parts:
            known += await play(run, *part, known)
        return known
    tasks = [asyncio.create_task(play(run, *part, known)) for part in parts]
    try:
        if kind == "gather":
            return str(await asyncio.gather(*tasks))
        if kind == "as they come":
            return str([await each for each in asyncio.as_completed(tasks)])
        first, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if kind == "race and wait":
            await asyncio.wait(tasks)
        return str([each.result() for each in tasks if each in first])
    finally:
        for each in tasks:
            each.cancel()


@pytest.mark.guarantee("code.replay")
@pytest.mark.parametrize(
    "number", [pytest.param(n, marks=[pytest.mark.sweep] * (n >= 20)) for n in range(150)]
)
@virtual_time
async def test_each_time_that_it_runs_again_it_ends_the_same(system, number):
    chance, numbers, ends = random.Random(number), itertools.count(), []
    code = program(chance, 3)

    async def count() -> str:
        """Gives a new number each time."""
        await asyncio.sleep(chance.choice([1, 2]))  # so that some end at the same moment
        return str(next(numbers))

    async def nap() -> Later:
        """Lets the conversation sleep."""
        return Later(timeout=chance.uniform(1, 9), default="")

    async def answer(request):
        return await count()

    async def job() -> None:
        """Runs the program, and then sleeps."""
        ends.append(await play(current_run(), *code))
        await current_run().call("nap")

    async def lead(run, prompt):
        await (job() if number % 2 else run.call("job"))

    model, store = Scripted(answer), Disk()
    tools = Tools(count, nap, job, safe_to_repeat=["job"])
    options = {"tools": tools, "allow": ["count", "nap", "job"], "max_live": 3, **led_by(lead)}
    async with service(model, system, store=store, **options) as host, host.conversation(id="c") as chat:
        assert (await chat.run("go").result).outcome == "completed"
    assert len(ends) > 1 and len(set(ends)) == 1
    for writes in chance.sample(range(1, len(store.batches)), 2):
        ends.clear()
        crashed = store.after_writes(writes)
        async with (
            service(model, system, store=crashed, **options) as host,
            host.conversation(id="c") as chat,
        ):
            assert (await chat.resume().result).outcome == "completed"
        assert len(set(ends)) <= 1, writes
