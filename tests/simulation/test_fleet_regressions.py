"""Bugs that the fleet's seeds found, each reduced to a scenario of its own."""

import asyncio
import contextlib

import pytest

from retinue import Chat, Host, Tools
from retinue.hosting.conversations import news
from retinue.hosting.conversations.conversation import Conversation
from retinue.hosting.conversations.mail import as_item
from retinue.hosting.conversations.recording import KEYED
from retinue.protocol import Log, Reply, Spent
from retinue.protocol import records as r
from retinue.stores.base import POSTED, StoreUnreachable
from retinue.system.handle import core_of
from retinue.testing.simulator.fleet import Fleet
from retinue.testing.simulator.world import VirtualWorld
from retinue.transcript.committer import Committer
from retinue.transcript.writer import Writer

from support.harness import Model, call, forever, virtual_time
from support.memory import MemoryStore, Silent
from support.projects import Cast, agent
from support.replicas import Replicas, Shop, visit
from support.restarts import WORKER, Disk, Lives, paid


def in_a_fleet(scenario, *turns, worker=True):
    """Runs `scenario(fleet, first, second)` on two hosts that only it disturbs."""

    async def play(request):
        await asyncio.sleep(1)
        await scenario(fleet, *fleet.replicas)

    def replica(system, store, version):
        return Host(
            model,
            system=system,
            store=store,
            workspace=False,
            worker=worker,
            agents=[WORKER],
            **Shop().options,
        )

    for seed in range(4):
        model, fleet = Model(*turns), Fleet(play, replica, VirtualWorld(seed), 2, 0)
        fleet.run()


async def on(replica, act):
    return (await replica.take(lambda host: visit(host, act))).result()


@virtual_time
async def test_a_cancel_from_before_the_run_had_an_id_stops_it(system):
    async with Replicas(system, Model(forever), MemoryStore()) as replicas:
        run = await visit(await replicas.host(), lambda chat: chat.send("go"))
        await asyncio.sleep(1)
        replicas.store.post("c", as_item(r.RunCancelled()))
        result = await run.result
        assert (result.outcome, result.reason) == ("cancelled", None)


@virtual_time
async def test_such_a_cancel_ends_the_run_of_a_tree_that_sleeps(system):
    async with Replicas(system, Model(call("pay")), MemoryStore(), worker=True, **Shop().options) as replicas:
        run = await visit(await replicas.host(), lambda chat: chat.send("go", key="k"))
        await asyncio.sleep(5)
        replicas.store.post("c", as_item(r.RunCancelled()))
        assert (await run.result).outcome == "cancelled"


@virtual_time
async def test_a_reply_that_comes_after_a_suspend_is_in_no_result(system):
    async def late(request):
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        return Reply("Late.", spent=Spent(output_tokens=1))

    async with Replicas(system, Model(late, Reply("Done.", spent=Spent(output_tokens=10)))) as replicas:
        chat = (host := await replicas.host()).conversation(id="c")
        first = chat.run("go")
        await asyncio.sleep(1)
        await chat.suspend()
        results = [await first.result, await chat.resume().result]
        assert sum(each.spent.output_tokens for each in results if each.spent) == 10
        assert (await host.usage()).output_tokens == 10


@virtual_time
async def test_a_host_that_gets_the_claim_tells_its_readers_what_they_missed(system):
    async def first_end(events):
        async for event in events:
            if event.type == "run-ended":
                return event.text
        return None

    async with Replicas(system, Model("Done."), Silent()) as replicas:
        chat = (await replicas.host()).conversation(id="c")
        reading = asyncio.ensure_future(first_end(chat.events()))
        await asyncio.sleep(5)
        await visit(await replicas.host(), lambda other: other.run("go").result)
        await asyncio.sleep(5)
        assert not reading.done()
        assert chat.session
        assert await reading == "Done."


@virtual_time
async def test_an_outage_does_not_mark_a_conversation_as_blocked(system):
    class Unreadable(MemoryStore):
        def glance(self, conversation):
            raise StoreUnreachable("away")

    async with Replicas(system, Model(), Unreadable(), worker=True) as replicas:
        replicas.store.post("c", as_item(r.Posted(id="m", text="go")))
        await replicas.host()
        await asyncio.sleep(5)
        assert (replicas.is_held(), replicas.store.find("c").state) == (True, "working")


@virtual_time
async def test_a_cancel_stays_in_the_mailbox_until_the_runs_end_is_stored(system):
    async with Replicas(system, Model(forever), Silent()) as replicas:
        chat = (await replicas.host()).conversation(id="c")
        run, held = chat.send("go"), core_of(chat).held
        await asyncio.sleep(1)
        replicas.store.post("c", as_item(r.RunCancelled(run_id=run.id)))
        await held.intake.take_mail()
        held.writer.flush()
        assert len(replicas.store.mail("c")) == 1
        await asyncio.sleep(1)
        assert (replicas.store.mail("c"), replicas.store.find("c").state) == ([], "idle")


@virtual_time
async def test_the_run_of_a_message_ends_if_it_is_cancelled_before_its_first_step(system):
    async with Replicas(system, Model(), MemoryStore(), worker=True) as replicas:
        for mail in (r.Posted(id=f"{KEYED}k", text="go"), r.RunCancelled()):
            replicas.store.post("c", as_item(mail))
        host = await replicas.host()
        await asyncio.sleep(1)
        run = await visit(host, lambda chat: chat.send("go", key="k"))
        assert (await run.result).outcome == "cancelled"


@virtual_time
async def test_a_run_whose_message_is_stored_outlasts_an_outage(system):
    class Failing(MemoryStore):
        blobs_fail = True

        def post(self, conversation, item, owner=None, **how):
            if item.key.endswith("second"):
                raise StoreUnreachable("away")
            return super().post(conversation, item, owner, **how)

        def blob(self, conversation, key):
            if self.blobs_fail:
                self.blobs_fail = False
                raise StoreUnreachable("away")
            return super().blob(conversation, key)

    async with Replicas(system, Model("Done."), Failing(), worker=True) as replicas:
        chat = (await replicas.host()).conversation(id="c")
        first, second = chat.send("go", key="first"), chat.send("more", key="second")
        assert ((await first.result).text, (await second.result).reason) == ("Done.", "transcript-error")


@virtual_time
async def test_a_claim_that_is_given_up_as_it_opens_does_not_wait_for_itself(system):
    async with Replicas(system, Model("Done."), MemoryStore()) as replicas:
        chat = (await replicas.host()).conversation(id="c")
        core_of(chat).borrow().close()
        assert (await chat.run("go").result).text == "Done."


@pytest.mark.parametrize(
    "act", [lambda chat: chat.cancel(), lambda chat: chat.prompts()], ids=["cancel", "read"]
)
def test_a_host_whose_claim_has_lapsed_does_not_answer_from_memory(act):
    async def scenario(fleet, first, second):
        await on(first, lambda chat: bool(chat.send("go")))
        await asyncio.sleep(1)
        first.link.failing = 1
        await asyncio.sleep(20)
        assert len(await on(second, lambda chat: chat.prompts())) == 1
        with pytest.raises(StoreUnreachable):
            await on(first, act)

    in_a_fleet(scenario, forever, call("pay"))


@virtual_time
async def test_late_news_of_mail_does_not_bring_an_erased_conversation_back(system):
    async with Replicas(system, Model(call("pay")), Silent(), **Shop().options) as replicas:
        await visit(await replicas.host(), lambda chat: bool(chat.send("go")), owner="acme")
        await asyncio.sleep(5)
        await (await replicas.host()).erase(owner="acme")
        MemoryStore.signal(replicas.store, ("c", POSTED))
        await asyncio.sleep(5)
        assert replicas.store.find("c") is None


@pytest.mark.guarantee("fleet.erase")
@pytest.mark.parametrize("is_made_again", [False, True])
@pytest.mark.parametrize("was_read", [False, True])
def test_a_run_ends_when_it_is_erased_and_every_signal_is_lost(was_read, is_made_again):
    async def scenario(fleet, first, second):
        fleet.server.loss = 1
        store = fleet.store
        if not was_read:
            store.claim("c", print)  # so that no worker takes the message
        run = await on(first, lambda chat: chat.send("go", key="k"))
        await asyncio.sleep(3)
        store.delete("c")
        if is_made_again:
            await on(second, lambda chat: bool(chat.send("go on", key="other")))
        result = await asyncio.wait_for(run.result, 60)
        assert (result.outcome != "completed", "erased" in result.detail or is_made_again) == (True, True)
        assert (store.find("c") is not None) == is_made_again

    in_a_fleet(scenario, call("pay"), call("pay"))


@pytest.mark.guarantee("fleet.asleep")
def test_a_tree_asleep_on_a_host_that_is_no_worker_wakes_though_the_signal_is_lost():
    async def scenario(fleet, first, second):
        fleet.server.loss = 1
        run = await on(first, lambda chat: chat.send("go"))
        await asyncio.sleep(3)
        (prompt,) = await on(second, lambda chat: chat.prompts())
        await on(second, lambda chat: chat.answer(prompt.id, "once"))
        assert (await asyncio.wait_for(run.result, 60)).text == "Paid."

    in_a_fleet(scenario, call("pay"), "Paid.", worker=False)


def test_a_stop_on_a_host_whose_claim_has_been_taken_over_reaches_the_new_holder():
    async def scenario(fleet, first, second):
        await on(first, lambda chat: bool(chat.send("go")))
        await asyncio.sleep(1)
        (child,) = await on(first, lambda chat: chat.agents())
        first.link.failing = 1
        await asyncio.sleep(20)
        first.link.failing = 0
        assert await on(first, lambda chat: chat.stop(child.agent_id))
        await asyncio.sleep(15)
        assert await on(second, lambda chat: chat.agents()) == []

    in_a_fleet(scenario, agent("job", "worker"), *[forever] * 4)


@pytest.mark.guarantee("fleet.anywhere")
def test_a_cancel_on_a_host_that_remembers_an_earlier_run_ends_the_present_one():
    async def scenario(fleet, first, second):
        fleet.server.loss = 1
        await on(first, lambda chat: bool(chat.send("go")))
        await asyncio.sleep(1)
        first.link.failing = 1
        await asyncio.sleep(20)
        await on(second, lambda chat: bool(chat.send("go on")))
        await asyncio.sleep(1)
        first.link.failing = 0
        assert await on(first, lambda chat: chat.cancel())
        await asyncio.sleep(15)
        assert (await on(second, lambda chat: chat.status())).state == "idle"

    in_a_fleet(scenario, forever, "Done.", forever)


@pytest.mark.guarantee("fleet.anywhere")
@pytest.mark.parametrize("cancelled_after", [1, 20])
@pytest.mark.parametrize("outage", [25, 120])
def test_a_run_that_is_cancelled_in_an_outage_ends_on_the_host_that_took_it_over(cancelled_after, outage):
    async def scenario(fleet, first, second):
        run = await on(first, lambda chat: chat.send("go"))
        await asyncio.sleep(1)
        first.link.failing = 1
        await asyncio.sleep(cancelled_after)
        run.cancel()
        await asyncio.sleep(outage - cancelled_after)
        assert (await on(second, lambda chat: chat.status())).state == "working"
        first.link.failing = 0
        await asyncio.sleep(15)
        assert (await on(second, lambda chat: chat.status())).state == "idle"

    in_a_fleet(scenario, *[forever] * 3)


@pytest.mark.guarantee("fleet.anywhere")
@virtual_time
async def test_a_resume_on_another_host_ends_though_the_next_run_begins_as_it_looks(system):
    for steps in range(40):
        async with Replicas(system, Model("First.", "Second."), MemoryStore()) as replicas:
            holder = (await replicas.host()).conversation(id="c")
            await holder.send("go").result
            run = (await replicas.host()).conversation(id="c").resume()
            for _ in range(steps):
                await asyncio.sleep(0)
            holder.send("go on")
            assert (await asyncio.wait_for(run.result, 60)).text in ("First.", "Second.")


@pytest.mark.guarantee("fleet.anywhere")
@virtual_time
async def test_a_resume_on_another_host_follows_a_message_that_is_still_in_the_mailbox(system):
    async with Replicas(system, Model("Done."), MemoryStore()) as replicas:
        replicas.store.post("c", as_item(r.Posted(id="first", text="go")))
        claim = replicas.store.claim("c", print)
        run = (await replicas.host()).conversation(id="c").resume()
        await asyncio.sleep(1)
        claim.release()
        assert (await run.result).text == "Done."


@pytest.mark.guarantee("fleet.erase")
@virtual_time
async def test_steering_a_run_does_not_bring_its_erased_conversation_back(system):
    async with Replicas(system, Model(call("pay"), "Noted."), Silent(), **Shop().options) as replicas:
        run = await visit(await replicas.host(), lambda chat: chat.send("go"))
        await asyncio.sleep(5)
        await (await replicas.host()).erase("c")
        run.steer("Be brief.")
        await asyncio.sleep(5)
        assert replicas.store.find("c") is None


@pytest.mark.guarantee("fleet.erase")
@pytest.mark.parametrize("was_read", [False, True])
def test_an_erased_run_ends_though_its_own_host_holds_a_new_conversation_of_that_id(was_read):
    async def scenario(fleet, first, second):
        fleet.server.loss = 1
        if not was_read:
            fleet.store.claim("c", print)  # so that no worker takes the message

        async def act(chat):
            run = chat.send("go", key="k")
            await asyncio.sleep(3)
            fleet.store.delete("c")
            chat.send("go on")
            return await asyncio.wait_for(run.result, 60)

        assert (await on(first, act)).outcome != "completed"

    in_a_fleet(scenario, *[call("pay")] * was_read, "Done.")


@pytest.mark.guarantee("fleet.timer")
@virtual_time
async def test_the_holder_goes_by_a_schedule_that_it_has_yet_to_hear_of(system):
    async with Replicas(system, Model(forever), Silent()) as replicas:
        holder, other = [(await replicas.host()).conversation(id="c") for _ in range(2)]
        holder.send("go")
        await asyncio.sleep(1)
        await other.schedule("tick", key="k", cron="0 9 * * *")
        assert await holder.unschedule("k")
        await holder.schedule("tick", key="k", cron="0 9 * * *")
        assert await other.unschedule("k")
        await holder.schedule("tick", key="k", cron="0 9 * * *")
        assert [each.key for each in await other.schedules()] == ["k"]


@pytest.mark.guarantee("fleet.anywhere")
@virtual_time
async def test_a_run_that_is_rewound_ends_for_whoever_follows_it(system):
    async with Replicas(system, Model(forever), MemoryStore()) as replicas:
        holder = (await replicas.host()).conversation(id="c")
        holder.send("go", key="k")
        await asyncio.sleep(1)
        run = (await replicas.host()).conversation(id="c").send("go", key="k")
        await asyncio.sleep(1)
        await holder.suspend()
        await holder.rewind()
        result = await asyncio.wait_for(run.result, 5)
        assert (result.outcome, result.reason) == ("cancelled", None)


@pytest.mark.guarantee("fleet.anywhere")
@virtual_time
async def test_a_cancelled_message_is_not_read_by_a_resume_that_only_repeats_the_result(system):
    async with Replicas(system, Model("Done."), MemoryStore()) as replicas:
        host, front = await replicas.host(), await replicas.host(worker=True, max_active=0)
        await visit(host, lambda chat: chat.send("go").result)
        await visit(front, lambda chat: bool(chat.send("more", key="k")))
        assert await visit(front, lambda chat: chat.cancel())
        chat = host.conversation(id="c")
        await chat.resume().result
        assert (await asyncio.wait_for(chat.send("more", key="k").result, 60)).outcome == "cancelled"


@pytest.mark.guarantee("durable.mailbox")
@virtual_time
async def test_a_stop_that_meets_a_suspend_holds_after_the_resume(system):
    for steps in range(12):
        cast = Cast(agent("job", "worker"), "Done.", job=[forever] * 2)
        async with Replicas(system, cast, MemoryStore()) as replicas:
            chat = (await replicas.host()).conversation(id="c")
            chat.send("go")
            await asyncio.sleep(1)
            suspending = chat.suspend()
            for _ in range(steps):
                await asyncio.sleep(0)
            assert await chat.stop("worker-1")
            await suspending
            assert (await asyncio.wait_for(chat.resume().result, 60)).text == "Done."
            assert len(cast["job"].requests) == 1


@pytest.mark.guarantee("durable.suspend")
@virtual_time
async def test_a_run_stays_suspended_only_while_the_chat_that_suspended_it_is_open(system):
    async with Replicas(system, Model(forever, "Done."), MemoryStore(), worker=True) as replicas:
        host = await replicas.host()
        waiting = host.conversation(id="c").send("go", key="k")
        async with host.conversation(id="c") as chat:
            await asyncio.sleep(1)
            await chat.suspend()
            await asyncio.sleep(60)
            assert (await chat.status()).state == "suspended"
        assert (await asyncio.wait_for(waiting.result, 60)).text == "Done."


@pytest.mark.guarantee("store.outage")
def test_a_worker_goes_on_after_an_outage_though_an_open_chat_waits_for_the_run():
    async def scenario(fleet, first, second):
        async def wait_in_the_chat(chat):
            run = chat.send("go", key="k")
            await asyncio.sleep(1)
            first.link.failing = 1
            await asyncio.sleep(45)
            first.link.failing = 0
            return await asyncio.wait_for(run.result, 60)

        second.told_to_stop.resolve(None)
        assert (await on(first, wait_in_the_chat)).text == "Done."

    async def slowly(request):
        await asyncio.sleep(2)
        return call("nothing")

    in_a_fleet(scenario, slowly, "Done.")


@pytest.mark.parametrize(
    "take_claim", [lambda chat: chat.session, lambda chat: chat.compact()], ids=["session", "compact"]
)
@virtual_time
async def test_a_sleeping_tree_wakes_though_an_open_chat_has_taken_its_claim(system, take_claim):
    async with Replicas(system, Model(call("pay")), MemoryStore(), worker=True, **Shop().options) as replicas:
        chat = (await replicas.host()).conversation(id="c")
        run = chat.send("go", key="k")
        await asyncio.sleep(5)
        take_claim(chat)
        await asyncio.sleep(5)
        (prompt,) = await chat.prompts()
        assert await chat.answer(prompt.id, "once")
        assert (await run.result).text == "done"


@pytest.mark.guarantee("durable.closed")
@virtual_time
async def test_an_open_chat_on_a_host_that_lacks_a_need_keeps_no_other_from_going_on(system):
    async with Replicas(system, Model(forever, "Done."), MemoryStore()) as replicas:
        async with replicas.make() as first:
            first.conversation(id="c", deps="the database").run("go")
            await asyncio.sleep(1)
        chat = (await replicas.host()).conversation(id="c")
        assert (await chat.resume().result).reason == "blocked"
        await replicas.host(worker=True, prepare=lambda id: {"deps": "the database"})
        await asyncio.sleep(20)
        assert chat.messages[-1].content == "Done."


def test_a_status_is_given_though_the_claim_is_taken_and_given_up_as_it_looks():
    async def scenario(fleet, first, second):
        await on(first, lambda chat: chat.send("go").result)

        async def look(chat):
            core_of(chat).borrow()  # as for a late signal of mail that is gone
            return await chat.status()

        for _ in range(10):
            assert (await on(second, look)).state == "idle"

    in_a_fleet(scenario, "Done.")


@pytest.mark.guarantee("fleet.erase")
@virtual_time
async def test_resume_all_does_not_bring_back_what_is_erased_as_it_opens(system):
    class ErasedOnceRead(Disk):
        is_doomed = False

        def claim(self, conversation, on_lost, owner=None, **how):
            claim = super().claim(conversation, on_lost, owner, **how)
            if self.is_doomed:
                self.is_doomed = False
                asyncio.get_running_loop().call_soon(lambda: (self.delete(conversation), on_lost()))
            return claim

    async with Replicas(system, Model(forever, "Done."), ErasedOnceRead()) as replicas:
        async with replicas.make() as first:
            first.conversation(id="c").run("go")
            await asyncio.sleep(1)
        replicas.store.is_doomed = True
        await (await replicas.host()).resume_all()
        await asyncio.sleep(5)
        assert replicas.store.find("c") is None


@pytest.mark.parametrize("end", [lambda host: host.erase("c"), lambda host: visit(host, Chat.cancel)])
@virtual_time
async def test_a_host_forgets_a_sleeper_that_another_has_ended_though_no_signal_says_so(
    system, end, monkeypatch
):
    monkeypatch.setattr(VirtualWorld, "poll_after", lambda world, seconds: seconds)
    async with Replicas(system, Model(call("pay")), Silent(), **Shop().options) as replicas:
        first, second = await replicas.host(), await replicas.host()
        async with first.conversation(id="c", keep_running=True) as chat:
            chat.send("go")
        await asyncio.sleep(700)
        assert not core_of(chat).closed.done()
        await end(second)
        await asyncio.sleep(700)
        assert core_of(chat).closed.done()


@pytest.mark.guarantee("fleet.asleep")
@pytest.mark.parametrize("is_in_the_store", [False, True])
@pytest.mark.parametrize("at", [0, 60], ids=["a message", "a timeout"])
@virtual_time
async def test_a_host_that_is_no_worker_tries_again_to_open_what_it_is_to_run(system, at, is_in_the_store):
    def prepare(id):
        is_due = at <= loop.time() - began < at + 3
        replicas.store.away = is_due and is_in_the_store
        if is_due and not is_in_the_store:
            raise ConnectionError("the application's database is away")

    loop, shop = asyncio.get_running_loop(), Shop(timeout=60)
    began = loop.time()
    async with Replicas(system, Model(call("build"), "Done."), prepare=prepare, **shop.options) as replicas:
        chat = (await replicas.host()).conversation(id="c")
        assert (await chat.send("go", key="k").result).text == "Done."


@pytest.mark.guarantee("fleet.anywhere")
@virtual_time
async def test_a_message_that_joins_a_resume_gets_its_own_answer_from_the_holder(system, monkeypatch):
    async def slowly(conversation, mail, post=Conversation.post, **how):
        await asyncio.sleep(1)
        return await post(conversation, mail, **how)

    monkeypatch.setattr(Conversation, "post", slowly)
    async with Replicas(system, Model("First.", "Second.")) as replicas:
        first, second = await replicas.host(), await replicas.host()
        await first.conversation(id="c").send("go").result
        chat = second.conversation(id="c")
        chat.resume()
        assert (await chat.send("more").result).text == "Second."


@pytest.mark.parametrize("is_erased", [False, True])
@virtual_time
async def test_a_late_finding_that_there_is_no_conversation_suspends_no_run(system, monkeypatch, is_erased):
    async def slow(request):
        await asyncio.sleep(100)
        return "Done."

    async def found_nothing_a_while_ago(*_):
        monkeypatch.undo()
        await asyncio.sleep(5)

    async with Replicas(system, Model(slow), MemoryStore(), worker=True) as replicas:
        await replicas.host()
        chat = (await replicas.host(max_active=0)).conversation(id="c")
        monkeypatch.setattr(news, "on_store_thread", found_nothing_a_while_ago)
        looking = asyncio.ensure_future(news.stop_if_erased(core_of(chat)))
        await asyncio.sleep(1)
        run = chat.send("go")
        await looking
        if is_erased:
            replicas.store.delete("c")
        result = await run.result
        assert (result.outcome, result.reason) == ("cancelled" if is_erased else "completed", None)


@pytest.mark.guarantee("durable.spend")
@pytest.mark.parametrize("seconds", [0.05, 0.15, 0.25, 0.35, 0.45])
@virtual_time
async def test_an_agent_that_is_stopped_as_it_resumes_keeps_what_it_had_spent(system, seconds):
    class SlowToList(Tools):
        async def tools_for_llm(self):
            await asyncio.sleep(0.1)
            return []

    cast = Cast(
        paid(agent("middle", "worker")),
        forever,
        middle=[paid(agent("leaf", "worker"))],
        leaf=[paid(call("unknown")), forever, forever],
    )
    async with Lives(system, cast, tools=SlowToList()) as lives:
        lives.chat.run("go")
        (await lives.restart()).resume()
        await asyncio.sleep(seconds)
        assert await lives.chat.stop("worker-1")
        assert (await lives.resumed()).spent.input_tokens == 300


@pytest.mark.guarantee("fleet.anywhere")
@virtual_time
async def test_a_blob_is_not_stored_before_the_events_that_it_may_point_to(system):
    writer = Writer(Committer(store := Disk()), "c")
    writer.take_claim()
    writer.add_event(Log("info", "first"))
    saving = writer.saved()
    writer.put_blob("place.txt", b"%d" % writer.add_event(Log("info", "second")))
    await saving
    await writer.saved()
    assert [(len(each.lines), each.blobs) for each in store.batches] == [(1, {}), (1, {"place.txt": b"2"})]
