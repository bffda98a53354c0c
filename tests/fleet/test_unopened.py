"""A conversation that a worker takes up and cannot open, since `prepare` raises or hangs."""

import asyncio

import pytest

from support.harness import Model, forever, virtual_time
from support.replicas import Replicas, visit
from support.restarts import standstill

pytestmark = pytest.mark.guarantee("durable.closed")


class Prepare:
    def __init__(self):
        self.is_broken, self.calls = True, 0

    def __call__(self, id):
        self.calls += 1
        if self.is_broken:
            raise KeyError("the application's database is down")


async def worker_that_has_failed(replicas, prepare):
    await visit(await replicas.host(worker=True, max_active=0), lambda chat: chat.send("Go."))
    worker = await replicas.host(worker=True, prepare=prepare)
    await standstill()
    return worker


@virtual_time
async def test_it_is_blocked_and_that_worker_still_reads_and_posts_at_once(system):
    async with Replicas(system, Model()) as replicas:
        worker, clock = await worker_that_has_failed(replicas, Prepare()), asyncio.get_running_loop().time
        began = clock()
        assert (await visit(worker, lambda chat: chat.status())).state == "blocked"
        assert await visit(worker, lambda chat: chat.prompts()) == []
        assert not await visit(worker, lambda chat: chat.settle("key", "late"))
        await visit(worker, lambda chat: chat.send("More."))
        assert clock() == began
        assert len(replicas.store.mail("c")) == 2
    assert not replicas.is_held()


@virtual_time
async def test_it_is_tried_again_now_and_then_and_goes_on_once_it_can(system):
    async with Replicas(system, Model("Done.")) as replicas:
        worker = await worker_that_has_failed(replicas, prepare := Prepare())
        await asyncio.sleep(100)
        assert prepare.calls == 4
        prepare.is_broken = False
        await asyncio.sleep(31)
        async with worker.conversation(id="c") as chat:
            assert ((await chat.status()).state, chat.messages[-1].content) == ("idle", "Done.")


@virtual_time
async def test_one_that_hangs_holds_up_nobody_for_more_than_a_minute(system):
    async with Replicas(system, Model()) as replicas:
        worker = await worker_that_has_failed(replicas, lambda id: forever())
        async with asyncio.timeout(61):
            await worker.suspend()
        assert not replicas.is_held()
        async with (await replicas.host(prepare=lambda id: forever())).conversation(id="c") as chat:
            assert "prepare timed out" in (await chat.resume().result).detail


@virtual_time
async def test_reading_does_not_wait_for_a_prepare_that_hangs(system):
    async with Replicas(system, Model()) as replicas:
        worker = await worker_that_has_failed(replicas, lambda id: forever())
        async with asyncio.timeout(1), worker.conversation(id="c") as chat:
            assert (await chat.status()).state == "working"
            assert await chat.prompts() == await chat.schedules() == []


@virtual_time
async def test_a_retry_does_not_say_that_it_is_not_blocked(system):
    async with Replicas(system, Model()) as replicas:
        assert await visit(await worker_that_has_failed(replicas, Prepare()), lambda chat: chat.retry())


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("keep_running", [True, False])
@virtual_time
async def test_prepare_can_look_at_its_own_conversation(system, key, keep_running):
    async def prepare(id):
        async with host.conversation(id=id) as chat:
            seen.append(((await chat.status()).owner, await chat.prompts(), await chat.agents()))

    seen = []
    async with Replicas(system, Model("Hello.", "Done.")) as replicas, asyncio.timeout(1):
        async with replicas.make() as first, first.conversation(id="c", owner="ada") as chat:
            await chat.send("Hi.").result
        host = await replicas.host(prepare=prepare)
        async with host.conversation(id="c", keep_running=keep_running) as chat:
            run = chat.send("Go.", key=key)
        assert (await run.result).outcome == ("completed" if keep_running else "cancelled")
    assert seen == [("ada", [], [])]


@pytest.mark.parametrize(
    "change",
    [
        lambda host, chat: chat.schedule("Again.", key="daily", cron="0 9 * * *"),
        lambda host, chat: chat.cancel(),
        lambda host, chat: host.erase("c"),
        lambda host, chat: host.conversation(id="c", deny=["pay"]),
    ],
    ids=["schedule", "cancel", "erase", "options"],
)
@virtual_time
async def test_a_prepare_that_would_change_its_own_conversation_is_refused_at_once(system, change):
    async def prepare(id):
        async with host.conversation(id=id) as chat:
            await change(host, chat)

    async with Replicas(system, Model()) as replicas:
        host = await replicas.host(prepare=prepare)
        async with asyncio.timeout(1), host.conversation(id="c") as chat:
            assert "prepare cannot change" in (await chat.run("Go.").result).detail
