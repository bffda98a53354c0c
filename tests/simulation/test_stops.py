"""Seeded users who send, answer and stop in quick succession, a few steps of the event loop apart."""

import asyncio
import itertools
import random

import pytest

from retinue.testing import Scripted, any_moment, simulate
from retinue.testing.simulator.world import VirtualWorld

from support.harness import call
from support.projects import agent
from support.replicas import Replicas, Shop, Slow, take_steps

pytestmark = [
    pytest.mark.guarantee("cancel.order"),
    pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 1000), marks=pytest.mark.sweep)]),
]
CANCELS = ("cancel the chat", "cancel the run", "erase")
SUSPENDS = ("suspend the chat", "suspend the host", "leave")


@pytest.fixture(autouse=True)
def with_polls(monkeypatch):
    monkeypatch.setattr(VirtualWorld, "poll_after", lambda self, seconds: seconds)


def play(scenario, seeds):
    for seed in seeds:
        dice = random.Random(seed)
        simulate(lambda system, dice=dice: asyncio.wait_for(scenario(system, dice), 5000), seed=seed)


def preparing(dice):
    """Gives a host's options, with which the opening of a conversation may take time."""
    seconds = dice.choice([0, 0, 0.5])
    return {"prepare": lambda id: asyncio.sleep(seconds)}


def say(chat, text, how):
    return chat.run(text) if how == "run" else chat.send(text, key=text if how == "key" else None)


async def stop(how, host, chat, run):
    match how:
        case "cancel the chat":
            assert await chat.cancel()
        case "cancel the run":
            run.cancel()
            await run.result
        case "erase":
            await host.erase("c")
        case "suspend the chat":
            await chat.suspend()
        case "suspend the host":
            await host.suspend()
        case "leave":
            await chat.__aexit__()


def prompts_of(chat):
    return [each.content for each in chat.messages if each.role == "user" and not each.origin]


def test_a_stop_ends_the_messages_before_it_and_they_keep_their_order(seeds):
    async def scenario(system, dice):
        async with Replicas(system, model := Slow(), **preparing(dice)) as replicas:
            sent = []
            for turn in range(2):
                async with replicas.make() as host, host.conversation(id="c") as chat:
                    runs = []
                    for place in range(dice.randint(1, 3)):
                        sent.append(text := f"{turn}.{place}")
                        runs.append(say(chat, text, dice.choice(["send", "key", "send" if place else "run"])))
                        await take_steps(dice.choice([0, 0, dice.randint(1, 25)]))
                    await stop(how := dice.choice(CANCELS + SUSPENDS), host, chat, runs[-1])
                    await asyncio.sleep(100)
                    ends = {((result := each.result.get()).outcome, result.reason) for each in runs}
                    assert ends == {("cancelled", "suspended" if how in SUSPENDS else None)}, how
                    assert model.answered == [], how
                    sent = [] if how == "erase" else sent
            async with (await replicas.host()).conversation(id="c") as chat:
                assert (await say(chat, "last", dice.choice(["send", "key", "run"])).result).text == "Done."
                prompts = prompts_of(chat)
        # A prompt that is cancelled before its run has opened leaves no trace.
        assert prompts == [each for each in [*sent, "last"] if each in prompts or not each.endswith(".0")]

    play(scenario, seeds)


def test_what_is_sent_to_any_replica_after_a_cancel_is_answered(seeds):
    async def scenario(system, dice):
        async with Replicas(system, model := Slow(), worker=dice.random() < 0.3) as replicas:
            hosts = [await replicas.host() for _ in range(2)]
            chats = [await replicas.enter_async_context(each.conversation(id="c")) for each in hosts]
            chat = dice.choice(chats)
            first = say(chat, "Pay.", dice.choice(["send", "key", "run"]))
            if dice.random() < 0.6:
                await any_moment()
            await stop(dice.choice(CANCELS[:2]), None, chat, first)
            if dice.random() < 0.5:
                await any_moment()
            second = say(dice.choice(chats), "Wait.", dice.choice(["send", "key", "run"]))
            results = [await first.result, await second.result]
            assert [each.outcome for each in results] == ["cancelled", "completed"], results
            assert model.answered == ["Wait."]

    play(scenario, seeds)


def test_a_stop_holds_while_a_sleeper_is_being_woken(seeds):
    async def scenario(system, dice):
        async def reply(request):
            requests.append(last := request.messages[-1].content)
            if last == "go" and has_child:
                return [agent("job", "worker")]
            if last in ("go", "job"):
                return [call(tool, id=f"call{next(numbers)}")]
            await asyncio.sleep(3)
            return "Done."

        async def give(chat):
            return await (chat.answer(prompts[0].id, True) if prompts else chat.settle(shop.keys[0], "built"))

        requests, numbers, shop = [], itertools.count(), Shop()
        tool, has_child = dice.choice(["pay", "build"]), dice.random() < 0.5
        async with Replicas(system, Scripted(reply), **shop.options, **preparing(dice)) as replicas:
            host, is_given = await replicas.host(), False
            async with host.conversation(id="c") as chat:
                runs = [chat.send("go")]
                await chat.status()
                await asyncio.sleep(dice.choice([0.1, 0.25, 2]))  # it falls asleep after 0.25 s
                prompts = await chat.prompts()
                for place in range(dice.randint(1, 3)):
                    if (act := dice.choice(["give", "resume", "send", "key"])) == "give":
                        assert await give(chat) != is_given
                        is_given = True
                    else:
                        runs.append(chat.resume() if act == "resume" else say(chat, f"hi {place}", act))
                    await take_steps(dice.choice([0, dice.randint(1, 30)]))
                await stop(how := dice.choice([CANCELS[0], CANCELS[2], *SUSPENDS]), host, chat, None)
                work = (len(requests), len(shop.paid))
                await asyncio.sleep(100)
                assert (len(requests), len(shop.paid)) == work, how
            if how in SUSPENDS:
                async with (await replicas.host()).conversation(id="c") as chat:
                    assert is_given or await give(chat)
                    assert (await chat.resume().result).outcome == "completed"
                    assert len(shop.paid) == (tool == "pay")
            else:
                assert {each.result.get().outcome for each in runs} == {"cancelled"}
                assert not await host.unfinished()

    play(scenario, seeds)
