"""Any host that shares the store serves any conversation, and each owner sees only their own."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from retinue import Attachment, Host, NotFound, Tools, current_run
from retinue.protocol import Reply
from retinue.stores.base import Batch, Standing, StoreUnreachable
from retinue.system.world import current_world

from support.harness import Model, call, forever, of_type, virtual_time
from support.projects import Cast, Pause, agent
from support.replicas import Replicas, Shop, Slow, kinds, stored_events, visit
from support.restarts import Disk, paid, standstill
from support.tenants import is_end, until_event

anywhere = pytest.mark.guarantee("fleet.anywhere")
PNG = b"\x89PNG\r\n\x1a\n" + b"pixels" * 50


@anywhere
@virtual_time
async def test_another_host_sends_reads_answers_and_stops_while_the_holder_works(system):
    shop = Shop()
    cast = Cast(
        [agent("a", "worker"), agent("b", "worker")], "Heard.", "Over.", "Over.", a=[call("pay")], b=[forever]
    )
    async with Replicas(system, cast, **shop.options) as replicas:
        first = (await replicas.host()).conversation(id="c").send("go")
        chat = (await replicas.host(never := Model())).conversation(id="c")
        await standstill()
        second = chat.send("Any news?")
        await standstill()
        assert [each.agent_id for each in await chat.agents()] == ["worker-1", "worker-2"]
        (prompt,) = await chat.prompts()
        assert [await chat.answer(prompt.id, "once") for _ in range(2)] == [True, False]
        assert [await chat.stop("worker-2") for _ in range(2)] == [True, False]
        results = [await run.result for run in (first, second)]
        assert (second.id, results[1].text, results[1].tool_uses) == (first.id, results[0].text, 2)
        assert "Any news?" in [each.content for each in chat.messages]
    assert (shop.paid, never.requests, results[0].outcome) == ([1], [], "completed")


@anywhere
@pytest.mark.parametrize("state", ["working", "waiting", "suspended"])
@pytest.mark.parametrize("by", ["chat", "run"])
@virtual_time
async def test_a_cancel_from_another_host_is_final(system, state, by):
    shop = Shop()
    cast = Cast(paid(agent("job", "worker")), job=[forever if state == "working" else call("pay")])
    async with Replicas(system, cast, **shop.options) as replicas:
        holder = await replicas.host()
        first = await visit(holder, lambda chat: chat.send("go"))
        await (asyncio.sleep(0.1) if state == "suspended" else standstill())
        chat = (await replicas.host()).conversation(id="c")
        if state == "suspended":
            await holder.suspend()
        assert (await chat.status()).state == state
        if by == "run" and state == "working":
            run = chat.resume()
            await standstill()
            run.cancel()
        else:
            assert await chat.cancel()
        await standstill()
        assert (await first.result).outcome == "cancelled"
        assert (await chat.cancel(), await chat.prompts(), await holder.resume_all()) == (False, [], [])
        assert ((await chat.status()).state, (await chat.send("Again.").result).outcome) == (
            "idle",
            "completed",
        )
    assert shop.paid == []


@anywhere
@pytest.mark.parametrize("by", ["chat", "run"])
@virtual_time
async def test_a_cancel_at_any_step_of_a_resume_is_final_and_every_host_hears_of_it(system, by):
    for steps in range(24):
        async with Replicas(
            system, Cast(agent("job", "worker"), job=[call("pay")]), **Shop().options
        ) as replicas:
            first = await visit(holder := await replicas.host(), lambda chat: chat.send("go"))
            await standstill()
            chat = (await replicas.host()).conversation(id="c")
            run = chat.resume()
            for _ in range(steps):
                await asyncio.sleep(0)
            run.cancel() if by == "run" else await chat.cancel()
            await standstill()
            assert (await holder.unfinished(), first.result.done()) == ([], True), steps
            assert [(await each.result).outcome for each in (first, run)] == ["cancelled"] * 2
            events = await stored_events(await replicas.host())
            ends = [each.run_id for each in of_type(events, "run-ended")]
            assert ends.count(first.id) == 1


@anywhere
@pytest.mark.parametrize("act", ["cancel", "steer"])
@virtual_time
async def test_what_a_run_is_told_in_an_outage_reaches_its_host_afterwards(system, act):
    class Mailroom(Disk):
        refuses = False

        def post(self, *item, **how):
            if self.refuses:
                raise StoreUnreachable("the store is away")
            return super().post(*item, **how)

    cast = Cast(thinking := Pause("Thought."), "Heard.")
    async with Replicas(system, cast, Mailroom()) as replicas:
        first = await visit(await replicas.host(), lambda chat: chat.send("go"))
        await standstill()
        run = (await replicas.host()).conversation(id="c").resume()
        await standstill()
        replicas.store.refuses = True
        run.cancel() if act == "cancel" else run.steer("Be brief.")
        await asyncio.sleep(40)
        replicas.store.refuses = False
        await asyncio.sleep(5)
        thinking.releasing()(None)
        result = await first.result
        assert (result.outcome, result.text) == (
            ("cancelled", "") if act == "cancel" else ("completed", "Heard.")
        )


@anywhere
@virtual_time
async def test_a_reader_takes_no_claim_and_makes_nothing(system):
    async with Replicas(system, Model()) as replicas:
        async with (await replicas.host()).conversation(id="c", owner="ada", deny=["pay"], deps=1) as chat:
            reading = asyncio.ensure_future(anext(chat.events(), None))
            assert (await chat.status()).state == "new"
            assert [await chat.prompts(), await chat.agents(), await chat.schedules(), [*chat.messages]] == [
                []
            ] * 4
            assert [await chat.cancel(), await chat.stop("a-1"), await chat.settle("k", 1)] == [False] * 3
        assert (await reading, replicas.store.conversations(), replicas.store.claims) == (None, [], [])


@anywhere
@virtual_time
async def test_live_tokens_reach_a_reader_elsewhere_and_are_signalled_only_for_one(system):
    class Slow:
        name = "slow"

        async def complete(self, request, on_text):
            for word in ("one ", "two"):
                await asyncio.sleep(1)
                on_text(word)
            return Reply("one two")

    async with Replicas(system, Slow()) as replicas:
        signals, host = [], await replicas.host()
        replicas.store.listen(lambda id, signal: signals.append(signal))
        async with (await replicas.host()).conversation(id="c") as reader:
            events = reader.events()
            reading = asyncio.ensure_future(until_event(events, is_end))
            await visit(host, lambda chat: chat.send("go").result)
            assert [each.text for each in of_type(await reading, "token")] == ["one ", "two"]
            await events.aclose()
        await standstill()
        signals.clear()
        await visit(host, lambda chat: chat.send("more").result)
    assert [each for each in signals if b"token" in each] == []


@pytest.mark.guarantee("durable.mailbox")
@pytest.mark.parametrize("worker", [False, True])
@virtual_time
async def test_a_second_message_with_one_key_is_the_first(system, worker):
    async with Replicas(system, model := Model("First.", "Second.", "Third."), worker=worker) as replicas:
        chats = [(await replicas.host()).conversation(id="c") for _ in range(2)]
        runs = [chat.send("go", key="request-1") for chat in chats]
        await runs[0].result
        await chats[0].send("more", key="request-2").result
        runs.append(chats[1].send("go", key="request-1"))
        assert [(await run.result).text for run in runs] == ["First."] * 3
        assert len({run.id for run in runs}) == 1
    assert [each.content for each in model.seen("user")] == ["go", "more"]


@pytest.mark.guarantee("media.once")
@virtual_time
async def test_an_attachment_goes_by_the_mailbox_and_is_stored_once(system):
    picture = Attachment(PNG, name="shot.png")
    async with Replicas(system, model := Model()) as replicas:
        for key in "ab":
            async with replicas.make() as host:
                await visit(
                    host, lambda chat, key=key: chat.send("Look.", key=key, attachments=[picture]).result
                )
        blobs = [data for batch in replicas.store.batches for data in batch.blobs.values()]
        assert (blobs.count(PNG), max(map(len, replicas.store.read("c", ""))) < len(PNG)) == (1, True)
    assert [each.attachments for each in model.seen("user")] == [(picture,)] * 2


@pytest.mark.guarantee("fleet.anywhere")
@pytest.mark.parametrize("where", ["another host", "an operator on the same host"])
@pytest.mark.parametrize("act", ["run", "rewind", "compact"])
@virtual_time
async def test_a_chat_that_is_open_between_runs_keeps_nobody_out(system, where, act):
    async with Replicas(system, Model(*["done"] * 5)) as replicas:
        first = await replicas.host()
        other = await replicas.host() if where == "another host" else first
        async with first.conversation(id="c", owner="ada") as idle, other.conversation(id="c") as chat:
            for prompt in ("one " * 500, "two"):
                await idle.run(prompt).result
            if act == "rewind":
                await chat.rewind()
            else:
                assert (
                    await (chat.run("three").result if act == "run" else chat.compact())
                ).outcome == "completed"
            assert (await idle.run("four").result).outcome == "completed"
            said = [each.content for each in idle.messages]
    assert {"run": "three" in said, "rewind": "two" not in said, "compact": "one " * 500 not in said}[act]


@virtual_time
async def test_a_run_that_has_slept_gives_no_event_that_is_only_for_stored_streams(system):
    model = Cast(agent("job", "worker"), job=[call("pay")])
    async with Replicas(system, model, **Shop().options) as replicas:
        chat = (await replicas.host()).conversation(id="c")
        run = chat.run("go")
        events = run.events()
        await asyncio.sleep(5)
        await chat.answer((await chat.prompts())[0].id, "once")
        seen = kinds([event async for event in events])
    assert "tool-ended" in seen and "replied" not in seen


@pytest.mark.parametrize("key", [None, "k"])
@virtual_time
async def test_a_run_that_sleeps_still_knows_its_conversation_and_its_spend(system, key):
    model = Model(paid(call("pay"), 100), paid("Done.", 10))
    async with Replicas(system, model, **Shop().options) as replicas:
        chat = (await replicas.host()).conversation(id="c", owner="ada", deps="database")
        run = chat.send("go", key=key)
        await asyncio.sleep(5)
        assert not replicas.is_held()
        assert (run.conversation_id, run.owner, run.deps) == ("c", "ada", "database")
        assert run.spent.total_tokens == 100
        await chat.answer((await chat.prompts())[0].id, "once")
        await run.result
        assert (run.conversation_id, run.owner, run.spent.total_tokens) == ("c", "ada", 110)


@pytest.mark.parametrize("stored", [True, False], ids=["run by an operator", "with no store"])
@virtual_time
async def test_a_tool_learns_the_owner_of_its_conversation(system, stored):
    owners = []

    async def whose() -> None:
        """Notes whose it is."""
        owners.append(current_run().owner)

    model, options = (
        Model(call("whose"), "done", call("whose"), "done"),
        {"tools": Tools(whose), "allow": ["whose"]},
    )
    async with (
        Replicas(system, model, **options) as replicas,
        Host(model, system=system, workspace=False, **options) as bare,
    ):
        host = await replicas.host()
        for chat in (
            lambda: host.conversation(id="c", owner="ada"),
            lambda: host.conversation(id="c") if stored else bare.conversation(owner="ada"),
        ):
            async with chat() as opened:
                await opened.send("go").result
    assert owners == ["ada", "ada"]


@pytest.mark.guarantee("fleet.owner")
@pytest.mark.parametrize("held", [False, True])
@virtual_time
async def test_a_conversation_does_not_exist_for_another_owner(system, held):
    async def whose() -> str:
        """Says whose it is."""
        return f"{current_run().owner} {current_run().conversation_id}"

    model = Model(paid(call("whose")), forever if held else "done")
    async with Replicas(system, model, tools=Tools(whose), allow=["whose"]) as replicas:
        host = await replicas.host()
        await visit(host, lambda chat: chat.send("go"), owner="ada")
        await standstill()
        written, chat = len(replicas.store.batches), host.conversation(id="c", owner="eve", deny=["whose"])
        for attempt in (
            chat.status,
            chat.prompts,
            chat.agents,
            chat.cancel,
            chat.schedules,
            chat.rewind,
            chat.__aenter__,
        ):
            with pytest.raises(NotFound, match="no conversation 'c'"):
                await attempt()
        for act in (
            lambda chat: chat.send("x"),
            lambda chat: chat.send("x", key="k"),
            lambda chat: anext(chat.events()),
        ):
            chat = host.conversation(id="c", owner="eve", keep_running=True)
            with pytest.raises(NotFound, match="no conversation 'c'"):
                done = act(chat)
                await (done if hasattr(done, "__await__") else chat.__aexit__())
        with pytest.raises(NotFound):
            await host.erase("c", owner="eve")
        assert (await host.conversations(owner="eve"), (await host.usage(owner="eve")).total_tokens) == (
            [],
            None,
        )
        assert [(each.id, each.spent.total_tokens) for each in await host.conversations(owner="ada")] == [
            ("c", 100)
        ]
        assert (len(replicas.store.batches), replicas.store.mail("c")) == (written, [])
    assert model.seen("tool")[0].content == "ada c"


@virtual_time
async def test_conversations_come_in_pages_by_state(system):
    async with Replicas(system, Cast(wait=[call("pay")]), **Shop().options) as replicas:
        host = await replicas.host()
        for id in "abcde":
            await visit(host, lambda chat, id=id: chat.send("wait" if id == "c" else "go"), id=id)
            await standstill()
        first = await host.conversations(limit=2)
        for after in (first[-1], first[-1].id, first[-1].cursor):
            assert [each.id for each in [*first, *await host.conversations(after=after)]] == [*"edcba"]
        assert [each.id for each in await host.conversations(state="waiting")] == ["c"]
        with pytest.raises(ValueError, match="state must be one of"):
            host.conversations(state="asleep")


@pytest.mark.guarantee("fleet.usage")
@virtual_time
async def test_usage_is_exact_across_hosts_rewinds_nested_runs_and_erasure(system):
    async def research() -> str:
        """Starts a run of its own."""
        return (await host.run("inner").result).text

    cast = Cast(
        paid(agent("job", "worker")),
        paid(call("research")),
        paid("done"),
        paid("again"),
        job=[paid("x")],
        inner=[paid("y")],
    )
    async with Replicas(system, cast, tools=Tools(research), allow=["research"]) as replicas:
        host = await replicas.host()
        await visit(host, lambda chat: chat.send("go").result, owner="ada")
        await asyncio.sleep(3600)
        since, other = (
            datetime.fromtimestamp(current_world().now(), UTC) - timedelta(minutes=5),
            await replicas.host(),
        )
        await visit(other, lambda chat: chat.rewind(1), owner="ada")
        await visit(other, lambda chat: chat.send("go").result, owner="ada")
        await host.erase(owner="ada")
        totals = [await host.usage(), await host.usage(owner="ada"), await other.usage(since=since)]
    assert [each.total_tokens for each in totals] == [600, 600, 100]


@pytest.mark.guarantee("fleet.erase")
@pytest.mark.parametrize("where", ["here", "elsewhere"])
@pytest.mark.parametrize("state", ["working", "waiting"])
@virtual_time
async def test_erase_stops_the_tree_and_leaves_nothing(system, where, state):
    shop, pause = Shop(), Pause(call("pay"))
    cast = Cast(agent("job", "worker"), job=[pause if state == "working" else call("pay")])
    async with Replicas(system, cast, **shop.options) as replicas:
        holder = await replicas.host()
        run = await visit(holder, lambda chat: chat.send("go"), owner="ada")
        await standstill()
        await (holder if where == "here" else await replicas.host()).erase("c")
        assert (await run.result).outcome == "cancelled"
        pause.releasing()(None)
        await asyncio.sleep(30)
        assert (replicas.store.conversations(), replicas.store.logs("c"), await holder.agents()) == (
            [],
            [],
            [],
        )
        assert (await visit(holder, lambda chat: chat.send("go").result, owner="bob")).text == "done"
    assert shop.paid == []


@virtual_time
async def test_a_worker_that_can_claim_but_not_read_rests_between_its_tries(system):
    store, claimed = Disk(), []
    claim_due = store.claim_due
    store.claim_due = lambda *asked: claimed.extend(claims := claim_due(*asked)) or claims
    async with Host(Model("Heard."), store=store, worker=True, workspace=False, system=system) as host:
        store.away = True
        (chat := host.conversation(id="c")).send("go", key="k")
        await asyncio.sleep(100)
        assert len(claimed) <= 4
        store.away = False
        await asyncio.sleep(100)
        assert chat.messages[-1].content == "Heard."


@anywhere
@pytest.mark.parametrize(("lease", "is_signalled"), [(0.1, False), (3, False), (60, True)])
@pytest.mark.parametrize("act", ["resume", "send", "send with a key"])
@virtual_time
async def test_whoever_waits_for_a_run_takes_it_over_from_a_dead_holder(system, act, lease, is_signalled):
    async with Replicas(system, Model(forever)) as replicas:
        async with replicas.make() as first:
            await visit(first, lambda chat: chat.send("go") and standstill())
        dead = replicas.store.claim("c", lambda: None)
        if not is_signalled:
            replicas.store.listen = lambda hear: lambda: None
        chat = (await replicas.host(Model("Done.", "Done."))).conversation(id="c")
        run = chat.resume() if act == "resume" else chat.send("more", key="k" if "key" in act else None)
        await asyncio.sleep(lease)
        assert not run.result.done()
        dead.release()
        async with asyncio.timeout(11):
            assert (await run.result).text == "Done."


@pytest.mark.guarantee("durable.mailbox")
@virtual_time
async def test_the_holder_acknowledges_a_stop_only_once_it_is_stored(system):
    async with Replicas(system, Cast(agent("job", "worker"), job=[forever])) as replicas:
        (chat := (await replicas.host()).conversation(id="c")).send("go")
        await standstill()
        replicas.store.away = True
        stopping = chat.stop("worker-1")
        await asyncio.sleep(5)
        assert not stopping.done()
        replicas.store.away = False
        assert await stopping


@anywhere
@pytest.mark.parametrize("sender", ["holder", "another host"])
@virtual_time
async def test_a_runs_events_follow_it_through_sleep_and_to_another_host(system, sender):
    shop = Shop()
    async with Replicas(system, Model([call("pay")], "Paid."), **shop.options) as replicas:
        front = await replicas.host(worker=True, max_active=100 if sender == "holder" else 0)
        if sender != "holder":
            await replicas.host(worker=True)
        chat = front.conversation(id="c")
        run, heard = chat.send("go"), []
        events, subscription = run.events(), run.subscribe(heard.append)
        await standstill()
        assert not replicas.is_held()
        late = run.events()
        await chat.answer((await chat.prompts())[0].id, "once")
        async with asyncio.timeout(60):
            read = [event async for event in events]
            await subscription.done
            assert heard == read == [event async for event in late]
    assert [event.seq for event in read] == list(range(1, len(read) + 1))
    assert [event.content for event in of_type(read, "tool-ended")] == ["paid 1"]
    assert (read[-1].outcome, read[-1].text) == ("completed", "Paid.")


@pytest.mark.guarantee("fleet.erase")
@virtual_time
async def test_no_listing_of_a_busy_store_misses_a_conversation(system):
    class Busy(Disk):
        def conversations(self, **which):
            page = super().conversations(**which)
            write("0")  # the oldest, which now moves to the front
            return page

    def write(id):
        claim = store.claim(id, None, "ada")
        store.append([Batch(claim, (), standing=Standing("waiting"))])
        claim.release()

    store, ids = Busy(), [str(number) for number in range(1100)]
    async with Replicas(system, Model(), store) as replicas:
        host = await replicas.host()
        for id in ids:
            write(id)
        await asyncio.sleep(1)
        assert sorted(await host.unfinished(), key=int) == ids


@pytest.mark.guarantee("fleet.anywhere")
@pytest.mark.parametrize("first", ["run", "compact"])
@pytest.mark.parametrize("state", ["at work elsewhere", "asleep", "suspended"])
@virtual_time
async def test_a_message_is_answered_though_the_run_that_it_joined_is_refused(system, state, first):
    model = Model(call("build"), "Done.", "Done.") if state == "asleep" else Slow()
    replicas = Replicas(system, model, **Shop().options)
    async with replicas, (await replicas.host()).conversation(id="c") as chat:
        if state == "at work elsewhere":
            await visit(await replicas.host(), lambda there: there.send("Go."))
        else:
            chat.send("Go.")
        await asyncio.sleep(1)
        if state == "suspended":
            await chat.suspend()
        result = chat.run("Other.").result if first == "run" else chat.compact()
        sent = chat.send("More.")
        replaces_it = (state, first) == ("suspended", "run")
        assert (await result).outcome == ("completed" if replaces_it else "failed")
        if state == "asleep":
            await asyncio.sleep(1)
            assert await chat.settle((await chat.status()).waits[0].key, "Built.")
        assert (await sent.result).text == "Done."
        assert [each.content for each in chat.messages].count("More.") == 1
