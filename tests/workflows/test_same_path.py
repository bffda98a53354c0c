"""Code that races its steps or cancels them takes the same path each time that it runs again."""

import asyncio
import itertools
from contextlib import suppress
from functools import partial

import pytest

from retinue import Later, Tools, current_run

from support.coded import Echo, led_by, lives_of, outcome_of, texts
from support.harness import events_of, of_type, virtual_time
from support.restarts import Disk

pytestmark = pytest.mark.guarantee("code.replay")


async def times_out(run):
    with suppress(TimeoutError):
        return (await asyncio.wait_for(run.delegate("worker", "slow"), 5)).text


async def tries_again(run, key=None):
    for seconds in (5, 5, 50):
        with suppress(TimeoutError):
            return (await asyncio.wait_for(run.delegate("worker", "slow", key=key), seconds)).text
    return None


async def gives_up_on_a_key(run):
    for _ in range(2):
        with suppress(TimeoutError):
            return (await asyncio.wait_for(run.delegate("worker", "slow", key="one"), 5)).text
    return None


async def races(run):
    tasks = [asyncio.create_task(run.delegate("worker", prompt)) for prompt in ("slow", "quick")]
    (first,), (last,) = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    await asyncio.sleep(1)
    last.cancel()
    return first.result().text


async def times_out_a_block(run):
    with suppress(TimeoutError):
        async with asyncio.timeout(12):
            return texts(await run.map("worker", ["slow", "slow"], limit=1))


async def times_out_a_tool(run):
    with suppress(TimeoutError):
        return (await asyncio.wait_for(run.call("hang"), 5)).content


async def takes_them_as_they_come(run):
    steps = [run.delegate("worker", "slow"), run.delegate("worker", "quick"), run.call("count")]
    found = [await each for each in asyncio.as_completed(list(map(asyncio.create_task, steps)))]
    return (
        await run.delegate("worker", repr([type(each).__name__ for each in found] + [found[-1].text]))
    ).text


async def lets_the_loser_finish(run):
    tasks = [asyncio.create_task(run.delegate("worker", prompt)) for prompt in ("quick", "slow")]
    first, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    await asyncio.wait(tasks)
    return texts(each.result() for each in first)


async def races_many(run):
    tasks = [asyncio.create_task(run.delegate("worker", prompt)) for prompt in ["slow"] * 40 + ["quick"]]
    return texts([await each for each in asyncio.as_completed(tasks)])


async def makes_one_call_in_two_branches(run):
    async def branch(prompt):
        await asyncio.wait_for(asyncio.gather(run.map("worker", [prompt, "other"])), 99)
        number = (await run.call("count")).content
        return (await run.delegate("worker", f"{prompt} has {number}")).text

    return await asyncio.gather(branch("slow"), branch("quick"))


@pytest.mark.parametrize(
    "steps",
    [
        *(times_out, tries_again, partial(tries_again, key="one"), gives_up_on_a_key, races),
        *(times_out_a_block, times_out_a_tool, takes_them_as_they_come, lets_the_loser_finish),
        *(races_many, makes_one_call_in_two_branches),
    ],
)
@pytest.mark.parametrize("where", ["agent", "tool"])
@virtual_time
async def test_after_a_sleep_code_sees_the_same_and_nothing_runs_again(system, steps, where):
    seen, model, numbers = [], Echo(slow=10, quick=2), itertools.count()

    async def count() -> int:
        """Gives a new number each time."""
        return next(numbers)

    async def hang() -> str:
        """Has an effect."""
        model.asked.append("hang")
        await asyncio.sleep(100)

    async def nap() -> Later:
        """Lets the conversation sleep."""
        return Later(timeout=1000, default="")

    async def job() -> str:
        """Works, and then waits."""
        seen.append((await steps(current_run()), list(model.asked)))
        return (await current_run().call("nap")).content

    async def lead(run, prompt):
        return await (job() if where == "agent" else run.call("job"))

    options = {
        "tools": Tools(count, hang, nap, job, safe_to_repeat=["job"]),
        "allow": ["count", "hang", "nap", "job"],
    }
    assert (
        await outcome_of(lead, model, system, store=Disk(), max_live=50, **options)
    ).outcome == "completed"
    before, after = seen
    assert after == before


@virtual_time
async def test_a_cancelled_child_starts_anew_if_edited_code_lets_it(system):
    async def before(run, prompt):
        await asyncio.wait([task := asyncio.create_task(run.delegate("worker", "slow"))], timeout=0.5)
        task.cancel()
        await run.delegate("worker", "slower")

    async def after(run, prompt):
        return (await run.delegate("worker", "slow")).text

    async with lives_of(before, Echo(slow=10, slower=20), system) as lives:
        events = await events_of(run := (await lives.restart(**led_by(after))).resume())
    assert (await run.result).text == "did slow"
    assert any("cancel" in each.message for each in of_type(events, "log"))


@virtual_time
async def test_what_wakes_the_code_comes_after_all_that_it_had_been_given(system):
    async def nap() -> Later:
        """Lets the conversation sleep."""
        return Later(timeout=1000, default="")

    async def lead(run, prompt):
        waking = asyncio.create_task(run.call("nap"))
        for number in range(100):
            await asyncio.create_task(run.delegate("worker", str(number)))
            assert not waking.done()
        return (await waking).content + "woke"

    result = await outcome_of(lead, Echo(), system, store=Disk(), tools=Tools(nap), allow=["nap"])
    assert result.text == "woke"
