import asyncio
import threading

import pykka
import pytest

from retinue import AgentLoop, Child, CompletionBus, Run, System, Tools

from support.harness import (
    Model,
    begin,
    call,
    events_of,
    forever,
    held,
    idle_run,
    one,
    start,
    subagents,
    task,
)

shutdown = pytest.mark.guarantee("cancel.shutdown")


def actors():
    return set(pykka.ActorRegistry.get_all())


def test_a_program_with_no_event_loop_can_delegate():
    threads = set(threading.enumerate())
    with System() as system:
        provider, heard = subagents(system), []
        run = start(provider, task("a"), lambda request: request.messages[-1].content, system=system)
        subscription = run.subscribe(heard.append)
        assert run.result.get(30).text == "answer to a"
        run.drained.get(30)
        subscription.done.get(30)
        assert provider.live_agents().get(30) == []
        assert asyncio.run(events_of(run)) == heard
        assert asyncio.run(one(provider, task("b"))).content == "answer to b"
    assert not {thread for thread in threading.enumerate() if thread.name != "retinue-worker"} - threads


def test_a_bus_tells_a_loop_which_system_to_use():
    with System() as system:
        assert start(None, bus=CompletionBus(system)).result.get(30).text == "done"


def test_a_run_with_no_event_loop_says_what_to_pass():
    with pytest.raises(RuntimeError, match="system="):
        start(None)


async def test_a_run_on_another_loop_than_its_system_is_told_so():
    with System() as system:
        run = start(subagents(system), task(), lambda request: request.messages[-1].content)
        assert "system=" in (await run.result).text


def test_a_system_is_started_once_and_before_use():
    system = System()
    with pytest.raises(RuntimeError, match="not been started"):
        Run.start(forever, system=system)
    with system:
        pass
    with pytest.raises(RuntimeError, match="only once"), system:
        pass


async def test_a_system_is_four_actors_however_many_children_it_has():
    before = actors()
    async with System() as system:
        provider, children = held(system, max_live=50)
        prompts = [str(number) for number in range(50)]
        for prompt in prompts:
            start(provider, task(prompt))
        await children.started(*prompts)
        assert len(actors() - before) == 4


@shutdown
async def test_leaving_stops_everything_and_resolves_every_future():
    before = actors()
    async with System() as system:
        provider, children = held(system)
        root, outside_any_run = start(provider, task("a"), forever), begin(provider, task("b"))
        await children.started("a", "b")
        futures = [provider.post_question("worker-1", "Which?"), provider.post_question("worker-2", "Why?")]
        futures += [provider.live_agents(), root.result, root.drained, idle_run(system).drained]
    assert all(future.done() for future in futures)
    assert [future.get().action for future in futures[:2]] == ["cancel"] * 2
    assert [run.result.get().outcome for run in (root, children["a"].run, children["b"].run)] == [
        "cancelled"
    ] * 3
    assert len(await outside_any_run) == 1
    assert system.stragglers == () and actors() == before


@shutdown
async def test_new_work_is_refused_during_and_after_the_shutdown():
    async def delegates_as_it_stops():
        try:
            started.set()
            await forever()
        finally:
            during.extend([await one(provider, task()), await start(None, system=system).result])

    during, started = [], asyncio.Event()
    async with System() as system:
        provider, children = held(system)
        Run.start(delegates_as_it_stops, system=system)
        await started.wait()
    for call_result, run_result in (during, [await one(provider, task()), await idle_run(system).result]):
        assert call_result.is_error and "shutting down" in call_result.content
        assert (run_result.outcome, run_result.reason) == ("failed", "shutdown")
    assert not children.specs
    assert (await provider.live_agents(), await provider.cancel_children()) == ([], 0)
    assert (await provider.post_question("worker-1", "Which?")).action == "cancel"


@shutdown
async def test_the_wait_is_bounded_and_names_what_would_not_stop():
    async with System(shutdown_grace=1) as system:
        provider, children = held(system)
        children["a"].stubborn = True
        root = start(provider, [task("a"), task("b")])
        await children.started("a", "b")
    children.release("a")
    assert "worker-1" in system.stragglers and "worker-2" not in system.stragglers
    assert root.drained.done() and children["a"].run.result.done() and children["a"].run.drained.done()


@shutdown
def test_an_exception_in_a_plain_with_block_stops_its_runs():
    working, finish = threading.Event(), threading.Event()

    def block() -> None:
        """Block a thread."""
        working.set()
        finish.wait(30)

    with pytest.raises(KeyboardInterrupt), System(shutdown_grace=0.05) as system:
        provider = subagents(system, lambda spec: Child(start(Tools(block), call("block"))))
        loop = AgentLoop([Model(task())], provider=provider, system=system)
        run = loop.run("go")
        assert working.wait(30)
        raise KeyboardInterrupt
    finish.set()
    assert run.result.get(0).outcome == "cancelled" and run.drained.done()
    assert loop.messages[-1].is_error and "worker-1" in system.stragglers


@shutdown
async def test_stop_all_leaves_no_future_unresolved():
    async with System() as system:
        provider, children = held(system)
        run = start(provider, task("a"), lambda request: request.messages[-1].content)
        await children.started("a")
        await asyncio.to_thread(pykka.ActorRegistry.stop_all)
        assert "internal-error" in (await run.result).text
        await run.drained
        assert (await children["a"].run.result).outcome == "cancelled"


@shutdown
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_closed_event_loop_leaves_no_future_unresolved():
    async def never_leaves():
        provider, children = held(await System().__aenter__())
        run = start(provider, task("a"), forever)
        await children.started("a")
        question = provider.post_question("worker-1", "Which?")
        return provider, [run.result, run.drained, children["a"].run.result, question, provider.live_count()]

    loop = asyncio.new_event_loop()
    provider, futures = loop.run_until_complete(never_leaves())
    loop.close()
    assert all(future.done() for future in futures)
    assert provider.cancel_children().get(30) == 0
