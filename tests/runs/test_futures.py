import asyncio
import threading

import pykka
import pytest

from retinue import Future, Run

from support.harness import everywhere, idle_run, on_threads, start, subagents, task


@everywhere
async def test_runs_and_handles_give_one_kind_of_future(system):
    provider, run = subagents(system), start(None)
    futures = [run.result, run.drained, provider.post_question("nobody", "Why?"), provider.cancel_children()]
    futures += [provider.live_agents(), provider.live_count(), provider.owned_count()]
    assert all(isinstance(future, Future) for future in futures)
    values = await asyncio.gather(*futures)
    assert all(future.done() for future in futures)
    assert [future.get() for future in futures] == values == [await future for future in futures]


@everywhere
async def test_cancelling_an_awaiter_leaves_the_future_and_the_run_alone(system):
    finish = asyncio.Event()

    async def work():
        await finish.wait()

    run = Run.start(work)
    other = asyncio.ensure_future(run.result)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run.result, 0.001)
    finish.set()
    assert (await other).outcome == "completed"


@everywhere
async def test_get_refuses_to_block_the_event_loop(system):
    with pytest.raises(RuntimeError, match="await"):
        idle_run(system).result.get(30)


@on_threads
async def test_another_thread_can_get_time_out_and_await(system):
    run = idle_run(system)
    with pytest.raises(TimeoutError):
        await asyncio.to_thread(run.result.get, 0.001)
    waiting = threading.Event()

    async def on_another_loop():
        asyncio.get_running_loop().call_soon(waiting.set)
        return await run.result

    readers = asyncio.gather(
        asyncio.to_thread(run.result.get), asyncio.to_thread(asyncio.run, on_another_loop())
    )
    await asyncio.to_thread(waiting.wait)
    run.cancel()
    assert [result.outcome for result in await readers] == ["cancelled"] * 2


@everywhere
async def test_callbacks_run_once_in_order_even_if_one_raises(system):
    run, called = start(None), []
    run.result.add_done_callback(lambda future: called.append("first") or 1 / 0)
    run.result.add_done_callback(lambda future: called.append(future.get().text))
    await run.drained
    run.result.add_done_callback(lambda future: called.append("late"))
    assert called == ["first", "done", "late"]


@on_threads
async def test_a_pykka_actor_can_subscribe(system):
    class Listener(pykka.ThreadingActor):
        def on_receive(self, event):
            heard.append(event.seq)

    heard, listener = [], Listener.start()
    try:
        await start(subagents(system), task()).subscribe(listener.tell).done
    finally:
        await asyncio.to_thread(listener.stop)
    assert len(heard) > 10 and heard == list(range(1, len(heard) + 1))
