"""The application's own races are choice points, and a real thread is named."""

import asyncio
import itertools
import threading

import httpx
import pytest
from fastapi import FastAPI

from retinue import AgentLoop, Tools
from retinue.protocol import ToolCall
from retinue.testing import Scripted, Violation, explore, simulate


async def by_thread_work(order, name):
    await asyncio.to_thread(order.append, name)


async def by_thread_return(order, name):
    await asyncio.to_thread(int)
    order.append(name)


async def by_equal_sleeps(order, name):
    for seconds in {"a": (0.3,), "b": (0.3,), "c": (0.1, 0.2)}[name]:
        await asyncio.sleep(seconds)
    order.append(name)


async def by_sync_tools(order, name):
    def note() -> None:
        """Note the name."""
        order.append(name)

    async def model(request):
        return "Done." if request.messages[-1].role == "tool" else [ToolCall("c1", "note", "{}")]

    await AgentLoop([Scripted(model)], provider=Tools(note)).run("Go.").result


def by_seeds(scenario):
    for seed in range(120):
        simulate(scenario, seed=seed)


def exhaustively(scenario):
    assert explore(scenario).finished


@pytest.mark.parametrize("run", [by_seeds, exhaustively])
@pytest.mark.parametrize("race", [by_thread_work, by_thread_return, by_equal_sleeps, by_sync_tools])
def test_racing_tasks_finish_in_every_order(race, run):
    orders = set()

    async def scenario(system):
        order = []
        await asyncio.gather(*(race(order, name) for name in "abc"))
        orders.add(tuple(order))

    run(scenario)
    assert orders == set(itertools.permutations("abc"))


def test_unequal_sleeps_keep_their_order():
    async def scenario(system):
        await asyncio.gather(asyncio.sleep(1), asyncio.sleep(1.001))

    assert explore(scenario, latency=5).orderings == 1


@pytest.mark.parametrize("run", [simulate, explore])
@pytest.mark.parametrize("timeout", [None, 5])
def test_a_sync_fastapi_route_is_named_as_the_cause(run, timeout):
    app = FastAPI()

    @app.get("/")
    def route():
        return "hello"

    async def scenario(system):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as client:
            await asyncio.wait_for(client.get("/"), timeout)

    with pytest.raises(Violation, match=r"system\.no-threads.*AnyIO worker thread"):
        run(scenario)


@pytest.mark.parametrize("run", [simulate, explore])
def test_a_thread_that_never_calls_back_is_named_too(run):
    may_end = threading.Event()
    thread = threading.Thread(target=may_end.wait, name="poller")

    async def scenario(system):
        thread.start()
        await asyncio.Event().wait()

    try:
        with pytest.raises(Violation, match=r"system\.no-threads.*poller"):
            run(scenario)
    finally:
        may_end.set()
        thread.join()
