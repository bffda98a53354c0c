"""A stopped agent may still get the reply that was on its way. Its tokens are billed all the same."""

import asyncio
import contextlib
import shutil
import threading
from pathlib import Path

import pytest

from retinue import AgentLoop, Child, Run, Session, Tools
from retinue.protocol import Reply, Spent

from support.harness import Model, call, on_threads, start, subagents, task, virtual_time

pytestmark = pytest.mark.guarantee("durable.spend")
EARLY, LATE = Spent(input_tokens=10), Spent(input_tokens=100)
ONE = Spent(input_tokens=1)


def straggler(system, seconds_to_end=0):
    """It spends before its stop, and again a second after."""

    async def body(run):
        run.add_spend(EARLY)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.sleep(1)
        run.add_spend(LATE)
        await asyncio.sleep(seconds_to_end)
        return "late"

    return Run.start(body, system=system)


def tree(system, depth, seconds_to_end=0, **options):
    """A line of agents with the straggler at `depth`. Only the straggler spends."""

    def spawn(spec):
        level = int(spec.prompt)
        if level == depth:
            return Child(straggler(system, seconds_to_end))
        return Child(start(provider, task(str(level + 1))))

    provider = subagents(system, spawn, **options)
    return provider


def keep(children, run):
    children.append(run)
    return Child(run)


def after(seconds):
    return lambda _: asyncio.sleep(seconds, Reply("done", spent=ONE))


async def tokens_of(run):
    result = await run.result
    return result.spent.total_tokens


@pytest.mark.parametrize("depth", [2, 3])
@virtual_time
async def test_a_run_that_goes_on_counts_what_came_after_its_childs_end(system, depth):
    children = []
    provider = subagents(system, lambda spec: keep(children, start(tree(system, depth - 1), task("1"))))
    loop = AgentLoop([Model(task(), after(5), after(0))], provider=provider)
    run = loop.run("go")
    await asyncio.sleep(1)
    children[0].cancel()
    assert [await tokens_of(run), await tokens_of(loop.run("again"))] == [111, 1]


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize(
    ("seconds_to_end", "loop_options", "pool_options"),
    [(0, {}, {}), (5, {"drain_grace": 2}, {}), (5, {}, {"cancel_grace": 0.5}), (0, {"drain_grace": 0.5}, {})],
    ids=["in-time", "ends-in-the-next-run", "given-up", "spends-in-the-next-run"],
)
@virtual_time
async def test_a_later_run_reports_what_came_after_a_result(
    system, depth, seconds_to_end, loop_options, pool_options
):
    provider = tree(system, depth, seconds_to_end, **pool_options)
    loop = AgentLoop([Model(task("1"), *[after(10)] * 3)], provider=provider, **loop_options)
    first = loop.run("go")
    await asyncio.sleep(1)
    first.cancel()
    assert await tokens_of(first) == 10
    later = [await tokens_of(loop.run("again")) for _ in range(3)]
    assert sorted(later) == [1, 1, 101]
    assert first.spent == EARLY


@virtual_time
async def test_a_completed_run_leaves_its_late_tokens_to_the_next(system):
    children = []
    provider = subagents(system, lambda spec: keep(children, start(tree(system, 1), task("1"))))
    loop = AgentLoop([Model(task(), after(0), after(0), after(0))], provider=provider)
    run = loop.run("go")
    await asyncio.sleep(1)
    children[0].cancel()
    assert [await tokens_of(run), *[await tokens_of(loop.run("again")) for _ in range(2)]] == [11, 101, 1]


@virtual_time
async def test_a_run_that_a_cancelled_tool_started_is_billed_to_its_end(system):
    async def nest() -> str:
        """Starts a run of its own."""
        return (await straggler(system).result).text

    loop = AgentLoop([Model(call("nest"), after(0))], provider=Tools(nest), system=system)
    first = loop.run("go")
    await asyncio.sleep(1)
    first.cancel()
    assert [await tokens_of(first), await tokens_of(loop.run("again"))] == [10, 101]


@on_threads
async def test_late_tokens_are_stored_for_the_next_process(system, tmp_path):
    """In the sample, a run was cancelled and its grandchild then spent 100 tokens more."""
    path = shutil.copy(Path(__file__).parents[1] / "transcript" / "version-1-late.jsonl", tmp_path)
    for tokens in (101, 1):
        with Session(path) as session:
            assert await tokens_of(start(None, after(0), session=session, system=system)) == tokens


@on_threads
async def test_what_a_thread_has_reported_counts_though_the_function_returns_in_that_turn(system):
    async def work(run):
        (thread := threading.Thread(target=run.add_spend, args=[Spent(input_tokens=7)])).start()
        thread.join()

    assert (await Run.start(work, system=system).result).spent == Spent(input_tokens=7)
