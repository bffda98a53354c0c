"""A cancel, a suspend or an erasure keeps its place among messages that have yet to reach the store."""

import asyncio
import itertools
from functools import partial

import pytest

from retinue import Budget, Host
from retinue.hosting.conversations.mail import as_item
from retinue.hosting.conversations.runner import SLEEP_AFTER
from retinue.protocol.records import Posted, RunCancelled
from retinue.system.handle import core_of
from retinue.system.world import current_world
from retinue.testing import any_moment, simulate

from support.coded import led_by
from support.harness import Model, call, forever, virtual_time
from support.replicas import Replicas, Shop, Slow, take_steps, visit
from support.restarts import Disk, standstill

pytestmark = pytest.mark.guarantee("cancel.order")


async def cancel(chat, run, by):
    if by == "the chat":
        assert await chat.cancel()
    else:
        run.cancel()
    assert (await run.result).outcome == "cancelled"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("by", ["the chat", "the run"])
def test_a_message_that_is_cancelled_at_once_is_not_answered(seed, key, by):
    async def scenario(system):
        async with Replicas(system, model) as replicas, (await replicas.host()).conversation(id="c") as chat:
            run = chat.send("Pay.", key=key)
            if seed:
                await any_moment()
            await cancel(chat, run, by)
            await asyncio.sleep(60)
            await chat.resume().result
            assert (await chat.status()).state == "idle"

    model = Slow()
    simulate(scenario, seed=seed)
    assert model.answered == []


@pytest.mark.parametrize("by", ["the chat", "the run"])
@pytest.mark.parametrize(("start", "keywords"), [("send", {}), ("send", {"key": "k"}), ("run", {})])
@virtual_time
async def test_the_message_after_a_cancel_is_the_one_that_is_answered(system, by, start, keywords):
    model = Slow()
    async with Replicas(system, model) as replicas, (await replicas.host()).conversation(id="c") as chat:
        await cancel(chat, chat.send("Pay."), by)
        assert (await getattr(chat, start)("Wait.", **keywords).result).outcome == "completed"
        assert [each.content for each in chat.messages] == ["Pay.", "Wait.", "Done."]
    assert model.answered == ["Wait."]


@pytest.mark.parametrize("start", ["send", "run"])
@virtual_time
async def test_a_cancel_that_waits_in_the_mailbox_ends_only_what_came_before_it(system, start):
    async def lead(run, prompt):
        prompts.append(prompt)
        return "Done."

    prompts = []
    async with Replicas(system, Slow(), **led_by(lead)) as replicas:
        for mail in Posted(id="m", text="Pay."), RunCancelled():
            replicas.store.post("c", as_item(mail))
        async with (await replicas.host()).conversation(id="c") as chat:
            assert (await getattr(chat, start)("Wait.").result).outcome == "completed"
    assert prompts == ["Wait."]


@virtual_time
async def test_a_cancel_between_two_messages_in_the_mailbox_leaves_the_second_a_run_of_its_own(system):
    async with Replicas(system, Slow()) as replicas:
        front = await replicas.host(worker=True, max_active=0)
        async with front.conversation(id="c") as chat:
            first = chat.send("Pay.")
            await standstill()
            replicas.store.post("c", as_item(RunCancelled()))
            second = chat.send("Wait.")
            await standstill()
            await replicas.host(worker=True)
            assert [(await each.result).outcome for each in (first, second)] == ["cancelled", "completed"]


@pytest.mark.parametrize("seed", range(4))
def test_messages_keep_their_order_at_any_step_of_the_opening(seed):
    async def said_after(system, steps):
        async with Replicas(system, Slow()) as replicas, (await replicas.host()).conversation(id="c") as chat:
            chat.send("One.")
            chat.send("Two.", key="two")
            await take_steps(steps)
            await chat.send("Three.", key="three").result
            return [each.content for each in chat.messages if each.role == "user"]

    for steps in range(16):
        assert simulate(partial(said_after, steps=steps), seed=seed) == ["One.", "Two.", "Three."], steps


@pytest.mark.parametrize("is_held_elsewhere", [False, True])
@virtual_time
async def test_a_message_with_a_key_does_not_overtake_one_that_waits_for_the_claim(system, is_held_elsewhere):
    async with Replicas(system, Slow()) as replicas:
        slow_to_open = await replicas.host(prepare=lambda id: asyncio.sleep(0.5))
        if is_held_elsewhere:
            await visit(await replicas.host(), lambda chat: chat.send("Hello."))
        async with slow_to_open.conversation(id="c") as chat:
            await standstill()
            runs = [chat.send("First."), chat.send("Second.", key="k"), chat.send("Third.")]
            for run in runs:
                await run.result
        async with slow_to_open.conversation(id="c") as chat:
            said = [each.content for each in chat.messages if each.role == "user"]
    assert said[-3:] == ["First.", "Second.", "Third."]


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("whole_host", [False, True])
@virtual_time
async def test_a_message_that_is_suspended_at_once_waits_for_a_resume(system, key, whole_host):
    async with Replicas(system, model := Slow()) as replicas:
        host = await replicas.host()
        async with host.conversation(id="c") as chat:
            chat.send("Pay.", key=key)
            await (host if whole_host else chat).suspend()
            await asyncio.sleep(60)
            assert model.answered == []
            assert ((await chat.resume().result).outcome, model.answered) == ("completed", ["Pay."])


@pytest.mark.parametrize("worker", [False, True])
@pytest.mark.parametrize(("key", "pause"), [(None, 0), ("k", 1)])
@virtual_time
async def test_a_run_stays_suspended_at_each_poll_of_the_store(system, worker, key, pause, monkeypatch):
    monkeypatch.setattr(type(current_world()), "poll_after", lambda self, seconds: seconds)
    async with Replicas(system, model := Slow(), worker=worker) as replicas:
        host = await replicas.host()
        async with host.conversation(id="c") as chat:
            run = chat.send("Pay.", key=key)
            if pause:
                await asyncio.sleep(pause)
            await chat.suspend()
            await asyncio.sleep(60)
            assert (model.answered, run.result.done()) == ([], not (worker and key))


@virtual_time
async def test_a_prompt_that_is_suspended_at_once_keeps_its_place_and_its_budget(system):
    model = Slow()
    async with Replicas(system, model) as replicas, (await replicas.host()).conversation(id="c") as chat:
        await chat.send("Hello.").result
        chat.run("Pay.", budget=Budget(max_seconds=5))
        chat.send("By card.")
        await chat.suspend()
        assert (await chat.resume().result).reason == "timeout"
        assert [each.content for each in chat.messages][-2:] == ["Pay.", "By card."]


@pytest.mark.guarantee("fleet.erase")
@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("which", [{"id": "c"}, {"owner": "ada"}, {"id": "c", "owner": "ada"}], ids=repr)
@virtual_time
async def test_a_message_that_is_on_its_way_is_erased_too(system, key, which):
    async with Replicas(system, model := Slow()) as replicas:
        host = await replicas.host()
        async with host.conversation(id="c", owner="ada") as chat:
            run = chat.send("My secret.", key=key)
            await host.erase(**which)
            await asyncio.sleep(60)
            assert (await run.result).outcome == "cancelled"
        assert (await host.conversations(), model.answered) == ([], [])


@pytest.mark.guarantee("durable.mailbox")
@virtual_time
async def test_leaving_waits_for_its_own_message_and_not_for_the_run(system):
    async def after(steps, host, text):
        await take_steps(steps)
        await visit(host, lambda chat: chat.send(text))

    for steps in range(30):
        async with Replicas(system, model := Slow()) as replicas:
            host = await replicas.host()
            await asyncio.gather(after(0, host, "One."), after(steps, host, "Two."))
            assert model.answered == [], steps


@pytest.mark.parametrize("key", [None, "k"])
@virtual_time
async def test_what_is_asked_right_after_a_message_comes_after_it(system, key):
    async with Replicas(system, Slow()) as replicas, (await replicas.host()).conversation(id="c") as chat:
        await chat.send("Hello.").result
        chat.send("Pay.", key=key)
        status, rewinding = chat.status(), chat.rewind()
        assert (await status).state == "working"
        with pytest.raises(RuntimeError, match="is running"):
            await rewinding


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("by", ["the chat", "the run"])
@virtual_time
async def test_a_message_to_a_sleeper_is_cancelled_with_it_at_any_step(system, key, by):
    for steps in range(30):
        async with Replicas(system, Model(call("pay"), forever), **Shop().options) as replicas:
            host = await replicas.host()
            async with host.conversation(id="c") as chat:
                first = chat.send("Pay.")
                await standstill()
                run = chat.send("By card.", key=key)
                await take_steps(steps)
                await cancel(chat, run, by)
                await standstill()
                assert ((await first.result).outcome, await host.unfinished()) == ("cancelled", []), steps


@virtual_time
async def test_a_sleeper_that_is_resumed_as_its_mail_wakes_it_is_heard_to_end(system):
    for before, after in itertools.product(range(20), (0, 1, 3)):
        async with Replicas(system, Model(call("pay"), forever), **Shop().options) as replicas:
            host = await replicas.host()
            async with host.conversation(id="c") as chat:
                first = chat.send("Pay.")
                await standstill()
                chat.send("By card.", key="k")
                await take_steps(before)
                run = chat.resume()
                await take_steps(after)
                run.cancel()
                await standstill()
                assert first.result.done(), (before, after)


@virtual_time
async def test_a_cancel_from_another_thread_counts_however_late_the_loop_hears_of_it(system):
    for before, late in itertools.product((0, 1, 4, 8, 12), range(0, 24, 2)):
        model = Slow()
        async with Replicas(system, model) as replicas, (await replicas.host()).conversation(id="c") as chat:
            run = chat.send("Pay.")
            await take_steps(before)
            core_of(run).cancel_scope.stop()  # what the other thread does by itself
            await take_steps(late)
            run.cancel()
            await asyncio.sleep(60)
        assert model.answered == [], (before, late)


@virtual_time
async def test_a_run_that_is_cancelled_as_it_falls_asleep_ends(system):
    for steps in range(8):
        async with Replicas(system, Model(call("pay")), **Shop().options) as replicas:
            host = await replicas.host()
            async with host.conversation(id="c") as chat:
                run = chat.send("Pay.")
                await asyncio.sleep(SLEEP_AFTER)
                await take_steps(steps)
                run.cancel()
                await standstill()
                assert await host.unfinished() == [], steps


@virtual_time
async def test_a_cancelled_message_is_not_given_the_result_of_the_run_after_it(system):
    async with Replicas(system, Slow()) as replicas:
        front = await replicas.host(worker=True, max_active=0)
        async with front.conversation(id="c") as chat:
            await cancel(chat, chat.send("Pay.", key="k"), "the chat")
            await replicas.host(worker=True)
            assert (await chat.send("Wait.").result).outcome == "completed"
            assert (await chat.send("Pay.", key="k").result).outcome == "cancelled"


@pytest.mark.parametrize("where", ["the mailbox", "the log"])
@pytest.mark.parametrize("is_coded", [False, True])
@virtual_time
async def test_a_prompt_comes_after_an_older_unread_message_and_before_a_newer(system, where, is_coded):
    async def lead(run, prompt):
        return f"Read {prompt}"

    async with Replicas(system, Slow(), **(led_by(lead) if is_coded else {})) as replicas:
        host = await replicas.host()
        if where == "the log":
            async with host.conversation(id="c") as chat:
                chat.send("First.", key="k")
        else:
            replicas.store.post("c", as_item(Posted(id="m", text="First.")))
        async with host.conversation(id="c") as chat:
            run = chat.run("Second.")
            chat.send("Third.")
            assert (await run.result).outcome == "completed"
            said = [each.content for each in chat.messages]
    prompts = ["First.", "Second.", "Third."]
    assert said == (
        [x for each in prompts for x in (each, f"Read {each}")] if is_coded else [*prompts, "Done."]
    )


@pytest.mark.parametrize("steps", range(6))
@virtual_time
async def test_a_prompt_makes_the_conversation_that_a_resume_has_just_missed(system, steps):
    class Watched(Disk):
        def claim(self, *arguments, **how):
            asked.set()
            return super().claim(*arguments, **how)

    asked = asyncio.Event()
    async with Replicas(system, Slow(), Watched()) as replicas:
        chat = await replicas.enter_async_context((await replicas.host()).conversation(id="c"))
        resumed = chat.resume()
        await asked.wait()
        resumed.cancel()
        await take_steps(steps)
        assert (await chat.run("Go.").result).text == "Done."


@pytest.mark.parametrize("key", [None, "k"])
@virtual_time
async def test_a_new_run_is_refused_while_a_message_is_on_its_way(system, key):
    async with Replicas(system, Slow()) as replicas, (await replicas.host()).conversation(id="c") as chat:
        sent = chat.send("First.", key=key)
        with pytest.raises(RuntimeError, match="still running"):
            chat.run("Second.")
        assert (await sent.result).outcome == "completed"


@pytest.mark.parametrize("by", ["the host", "a chat that is left"])
@virtual_time
async def test_a_suspended_sleeper_is_left_alone_when_its_time_comes(system, by):
    model, shop = Model(call("build"), "Done."), Shop(timeout=30, default="late")
    async with Replicas(system, model, **shop.options) as replicas:
        host = await replicas.host()
        async with host.conversation(id="c") as chat:
            run = chat.send("Build.")
            await standstill()
            await (host.suspend() if by == "the host" else visit(host, lambda other: other.suspend()))
            assert (await run.result).reason == "suspended"
            await asyncio.sleep(60)
            assert len(model.requests) == 1
            assert (await chat.resume().result).text == "Done."


@pytest.mark.parametrize("start", ["send", "run"])
@pytest.mark.parametrize("id", ["c", None])
@virtual_time
async def test_a_run_that_works_here_is_cancelled_before_the_cancel_is_awaited(system, id, start):
    model = Slow()
    host = Host(model, system=system, workspace=False, store=id and Disk())
    async with host, host.conversation(id=id) as chat:
        first = chat.send("Pay.")
        await standstill()
        cancelling, second = chat.cancel(), getattr(chat, start)("Wait.")
        assert await cancelling
        assert [(await each.result).outcome for each in (first, second)] == ["cancelled", "completed"]
    assert model.answered == ["Wait."]
