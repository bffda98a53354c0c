"""What a chat does with a conversation that has been erased, or that never was."""

import asyncio

import pytest

from support.harness import Model, call, virtual_time
from support.memory import MemoryStore, Silent
from support.replicas import Replicas, Shop, visit

pytestmark = pytest.mark.guarantee("fleet.erase")


WAYS_TO_SEND = {
    "run": lambda chat: chat.run("Pay."),
    "send": lambda chat: chat.send("Pay."),
    "keyed send": lambda chat: chat.send("Pay.", key="request-2"),
}


@pytest.mark.parametrize("store", [MemoryStore, Silent])
@pytest.mark.parametrize("is_erased_here", [True, False])
@pytest.mark.parametrize("way", WAYS_TO_SEND)
@virtual_time
async def test_a_chat_that_outlives_an_erase_keeps_its_options(system, way, is_erased_here, store):
    shop, model = Shop(), Model("Hello.", call("pay"), "Done.")
    async with Replicas(system, model, store(), **shop.options | {"allow": ["pay"]}) as replicas:
        host, other = await replicas.host(), await replicas.host()
        async with host.conversation(id="c", deny=["pay"], instructions="Be brief.") as chat:
            await chat.send("Hi.").result
            await (host if is_erased_here else other).erase("c")
            await asyncio.sleep(15)
            assert (await WAYS_TO_SEND[way](chat).result).text == "Done."
    assert shop.paid == []
    assert "Be brief." in model.seen("system")[0].content


@virtual_time
async def test_a_worker_gets_the_options_of_a_chat_that_outlived_an_erase(system):
    shop, model = Shop(), Model("Hello.", call("pay"), "Done.")
    async with Replicas(system, model, **shop.options | {"allow": ["pay"]}) as replicas:
        front, worker = await replicas.host(worker=True, max_active=0), await replicas.host(worker=True)
        async with front.conversation(id="c", deny=["pay"]) as chat:
            await chat.send("Hi.").result
            await worker.erase("c")
            assert (await chat.send("Pay.").result).text == "Done."
    assert shop.paid == []


@pytest.mark.parametrize("options", [{}, {"owner": "ada", "instructions": "Ada lives in Paris."}])
@virtual_time
async def test_only_a_message_begins_a_conversation(system, options):
    async with Replicas(system, Model()) as replicas:
        host = await replicas.host()
        async with host.conversation(id="c", **options) as chat:
            assert (await chat.resume().result).reason == "no-prompt"
            assert (await chat.compact()).outcome == "completed"
            with pytest.raises(ValueError, match="cannot take back 1 turns: the conversation has 0"):
                await chat.rewind()
            assert not await chat.cancel()
            assert replicas.store.find("c") is None
            assert (await chat.run("Hi.").result).outcome == "completed"


@pytest.mark.parametrize("turns", range(12))
@virtual_time
async def test_a_message_that_joins_a_resume_of_nothing_is_answered(system, turns):
    async with Replicas(system, Model("Hello.")) as replicas:
        host = await replicas.host()
        async with host.conversation(id="c") as chat:
            chat.resume()
            for _ in range(turns):
                await asyncio.sleep(0)
            assert (await chat.send("Hi.").result).text == "Hello."


@virtual_time
async def test_another_owner_resumes_nothing(system):
    async with Replicas(system, Model("A secret.")) as replicas:
        host = await replicas.host()
        await visit(host, lambda chat: chat.run("Hi.").result, owner="ada")
        chat = host.conversation(id="c", owner="eve")
        for result in (await chat.resume().result, await chat.compact()):
            assert (result.outcome, result.text) == ("failed", "")
            assert result.detail == "there is no conversation 'c'"
