"""What is told, spent and promised once stays so, however often the process starts again."""

import asyncio
import gc
import threading
import weakref

import pytest

from retinue import AgentLoop, Budget, Hooks, Host, Tools, TranscriptError, current_run
from retinue.protocol import Deliverable, Message, Reply, ToolCall
from retinue.stores import FileStore
from retinue.system.handle import core_of
from retinue.testing import any_moment
from retinue.testing.scenarios.stage import CountingSession

from support.harness import Model, call, forever, now, of_type, on_threads, until, unwrapped, virtual_time
from support.projects import Cast, Pause, agent, agent_id_in, background
from support.replicas import Replicas, Shop, kinds, stored_events, visit
from support.restarts import Disk, Lives, every_way, paid, standstill


def working(seconds, then="done"):
    async def turn(request):
        await asyncio.sleep(seconds)
        return then

    return turn


@pytest.mark.guarantee("durable.told-once")
@every_way
@virtual_time
async def test_four_restarts_at_one_prompt_repeat_no_event_hook_or_callback(system, how):
    shop, asked, hooked = Shop(), [], []
    hooks = Hooks(
        before_tool=lambda call: hooked.append(call.name), child_started=lambda _: hooked.append("child")
    )
    options = shop.options | {
        "on_permission": lambda request: asked.append(request.id) or "later",
        "hooks": hooks,
    }
    async with Lives(system, Cast(agent("job", "worker"), job=[call("pay")]), how, **options) as lives:
        lives.chat.send("go")
        for _ in range(4):
            (await lives.restart()).resume()
        await standstill()
        assert (len(asked), sorted(hooked)) == (1, ["agent", "child", "pay"])  # on threads, in any order
        await lives.chat.answer(asked[0], "once")
        await lives.chat.resume().result
        await lives.chat.__aexit__()
        events = [unwrapped(each) for each in await stored_events(lives.host)]
    assert [kinds(events).count(kind) for kind in ("run-started", "tool-started", "tool-ended")] == [2, 2, 2]
    assert [each.state for each in of_type(events, "agent")] == ["working", "done"]
    assert [each.state for each in of_type(events, "state")] == ["waiting", "working"]
    assert [each.text for each in of_type(events, "message")] == ["go"]


@pytest.mark.guarantee("durable.told-once")
@every_way
@virtual_time
async def test_results_and_usage_events_each_add_up_to_what_was_spent(system, how):
    cast = Cast(
        paid(agent("job", "worker")), paid("done"), job=[paid(call("nothing")), *[forever] * 3, paid("found")]
    )
    async with Lives(system, cast, how) as lives:
        runs = [lives.chat.send("go")]
        for _ in range(3):
            runs.append((await lives.restart()).resume())
        results = [await run.result for run in (runs[-1:] if how == "crash" else runs)]
        await lives.chat.__aexit__()
        usage = of_type(map(unwrapped, await stored_events(lives.host)), "usage")
        assert (await lives.host.usage()).total_tokens == 400
    assert sum(each.spent.total_tokens for each in results if each.spent) == 400
    assert sum(each.spent.total_tokens for each in usage) == 400


@pytest.mark.guarantee("durable.budget")
@every_way
@virtual_time
async def test_working_time_carries_over_restarts(system, how):
    async with Lives(system, Model(*[forever] * 9), how, budget=Budget(max_seconds=3.5)) as lives:
        run, restarts = lives.chat.send("go"), 0
        while await standstill() or not run.result.done():
            await lives.chat.suspend() if how == "suspend" else await lives.restart(at_once=True)
            run, restarts = lives.chat.resume(), restarts + 1
    assert ((await run.result).reason, restarts) == ("timeout", 3)


@pytest.mark.guarantee("durable.budget")
@virtual_time
async def test_a_background_childs_work_counts_as_the_trees_time(system):
    async with Lives(
        system, Cast(background("job", "worker"), job=[working(5)]), budget=Budget(max_seconds=1)
    ) as lives:
        began = now()
        assert (await lives.chat.send("go").result).reason == "timeout"
        assert now() - began == pytest.approx(1, abs=0.05)


@pytest.mark.guarantee("durable.budget")
@pytest.mark.parametrize("cap", ["max_total_tokens", "max_cost", "max_seconds"])
@virtual_time
async def test_a_budget_of_zero_starts_no_request(system, cap):
    async with Lives(system, model := Model(), budget=Budget(**{cap: 0})) as lives:
        assert ((await lives.chat.send("go").result).reason, model.requests) == ("budget-exhausted", [])


@pytest.mark.guarantee("durable.mailbox")
@every_way
@pytest.mark.parametrize("settled", ["on the bus", "by the chat", "while nothing runs", "before the restart"])
@virtual_time
async def test_an_operation_outlives_a_restart(system, how, settled):
    async def build() -> str:
        """Starts a build."""
        await current_run().bus.open("build-17", "build", "the build")
        if settled == "before the restart":
            await current_run().bus.settle("build-17", Deliverable("build", body="It passed."))
            await forever()
        return "started"

    async with Lives(system, Model(call("build")), how, tools=Tools(build), allow=["build"]) as lives:
        lives.chat.send("go")
        chat = await lives.restart()
        if settled == "while nothing runs":
            assert await chat.settle("build-17", "It passed.")
        run = chat.resume()
        await standstill()
        if settled in ("on the bus", "by the chat"):
            assert [(each.kind, each.key) for each in (await chat.status()).waits] == [
                ("operation", "build-17")
            ]
            by_bus = settled == "on the bus"
            assert await (
                run.bus.settle("build-17", Deliverable("build", body="It passed."))
                if by_bus
                else chat.settle("build-17", "It passed.")
            )
        assert ((await run.result).outcome, lives.heard().count("It passed.")) == ("completed", 1)


@pytest.mark.guarantee("durable.mailbox")
@virtual_time
async def test_overlapping_visits_lose_no_message_and_raise_nothing(system):
    async def one(text):
        await any_moment()
        await visit(host, lambda chat: chat.send(text))

    async with Replicas(system, Model()) as replicas:
        host, sent = await replicas.host(), [[f"{round} {n}" for n in range(4)] for round in range(25)]
        for texts in sent:
            await asyncio.gather(*map(one, texts))
        await standstill()
        heard = [each.content for each in host.conversation(id="c").messages if each.role == "user"]
    assert sorted(heard) == sorted(text for texts in sent for text in texts)


class Full(Disk):
    """It takes no batch with a line of more than `room` bytes."""

    room = 5000

    def append(self, batches):
        fits = all(len(line.data) <= self.room for batch in batches for line in batch.lines)
        return super().append(batches) if fits else [TranscriptError("the disk is full")] * len(batches)


@pytest.mark.guarantee("durable.mailbox")
@pytest.mark.parametrize("keep_running", [False, True])
@pytest.mark.parametrize("moment", [0, 1])
@virtual_time
async def test_a_message_that_cannot_be_stored_is_not_acknowledged(system, keep_running, moment):
    async with Replicas(system, Model(), Full()) as replicas:
        with pytest.raises(TranscriptError, match="the disk is full"):
            async with (await replicas.host()).conversation(id="c", keep_running=keep_running) as chat:
                chat.send("long " * 2000)
                await asyncio.sleep(moment)


@pytest.mark.guarantee("durable.poison")
@virtual_time
async def test_a_reply_that_cannot_be_stored_is_not_paid_for_again(system):
    model = Model(*[paid("long " * 2000, 1000)] * 10)
    async with Replicas(system, model, Full()) as replicas:
        host = await replicas.host()
        await visit(host, lambda chat: chat.send("go"))
        for _ in range(5):
            await standstill()
            await host.resume_all()
        status = await visit(host, lambda chat: chat.status())
        assert (len(model.requests), status.state, status.spent.total_tokens) == (1, "blocked", 1000)
        replicas.store.room = 10**6
        assert (await visit(host, lambda chat: chat.resume().result)).spent.total_tokens == 2000


@pytest.mark.guarantee("durable.poison")
@virtual_time
async def test_a_conversation_that_ends_its_process_is_blocked_and_takes_no_other_with_it(system):
    async def crash() -> str:
        """Ends the process."""
        deaths.append(replicas.store.after_a_crash())
        await forever()

    async def reply(request):
        return call("crash") if request.messages[-1].content == "crash" else await working(5)(request)

    deaths, options = [], {"tools": Tools(crash, safe_to_repeat=["crash"]), "allow": ["crash"]}
    async with Replicas(system, Model(*[reply] * 20), **options) as replicas:
        async with replicas.make() as host:
            await visit(host, lambda chat: chat.send("slow"), id="healthy")
            await visit(host, lambda chat: chat.send("crash"))
            await standstill()
            replicas.store = replicas.store.after_a_crash()
        deaths.clear()
        for _ in range(5):
            async with replicas.make() as host:
                known = len(deaths)
                await host.resume_all()
                await asyncio.sleep(60)
            replicas.store = deaths[-1] if len(deaths) > known else replicas.store
        host = await replicas.host()
        assert {each.id: each.state for each in await host.conversations()} == {
            "c": "blocked",
            "healthy": "idle",
        }
        assert "3 times" in (await visit(host, lambda chat: chat.status())).reason
        assert ((await visit(host, lambda chat: chat.send("Hello?").result)).reason, len(deaths)) == (
            "blocked",
            3,
        )
        await visit(host, lambda chat: chat.resume())
        await standstill()
        assert len(deaths) == 4


@pytest.mark.guarantee("durable.poison")
@virtual_time
async def test_restarts_while_a_person_is_being_asked_block_nothing(system):
    async with Lives(system, Model(call("pay")), **Shop().options | {"on_permission": forever}) as lives:
        lives.chat.send("go")
        for _ in range(5):
            await lives.restart()
            assert len(await lives.host.resume_all()) == 1


@pytest.mark.guarantee("durable.history")
@every_way
@virtual_time
async def test_compact_and_rewind_refuse_to_destroy_an_open_prompt(system, how):
    shop = Shop()
    async with Lives(system, Model("first", call("pay")), how, **shop.options) as lives:
        await lives.chat.send("one").result
        lives.chat.send("two")
        chat = await lives.restart()
        assert "unfinished" in (await chat.compact()).detail
        with pytest.raises(RuntimeError, match="waits for pay"):
            await chat.rewind(1)
        assert await chat.answer((await chat.prompts())[0].id, "once")
        assert ((await chat.resume().result).outcome, shop.paid) == ("completed", [1])


@pytest.mark.guarantee("durable.history")
@virtual_time
async def test_a_rewind_takes_back_only_the_prompt_that_never_began(system):
    async with Lives(system, Model("first")) as lives:
        await lives.chat.run("one").result
        lives.chat.run("two")
        await lives.chat.suspend()
        await lives.chat.rewind(1)
        assert [each.content for each in lives.chat.messages] == ["one", "first"]
        assert (await lives.chat.status()).state == "idle"


@pytest.mark.guarantee("durable.history")
@virtual_time
async def test_spend_outlives_a_rewind_after_a_crash(system):
    cast = Cast(paid(agent("job", "worker")), paid("done"), job=[paid(call("nothing")), forever])
    async with Lives(system, cast) as lives:
        lives.chat.run("go")
        await (await lives.restart()).rewind(1)
        assert (await lives.chat.run("go").result).spent.total_tokens == 300
        assert (await lives.host.usage()).total_tokens == 300


def spoil(store, statement):
    store._database.write([(statement, {})])


@pytest.mark.guarantee("store.whole")
@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (
            "DELETE FROM retinue2_lines WHERE log = 'worker-1'",
            "'worker-1' of the conversation 'c' is missing",
        ),
        ("DELETE FROM retinue2_lines WHERE log = 'worker-1' AND number = 4", "has lost its line 4"),
        ("UPDATE retinue2_lines SET data = x'7b' WHERE log = 'worker-1' AND number = 5", "line 5"),
        ("DELETE FROM retinue2_lines WHERE log = ''", "has lost its own log"),
    ],
)
@virtual_time
async def test_a_spoilt_log_is_named_and_no_effect_is_repeated(system, damage, named):
    shop = Shop()
    cast = Cast(agent("job", "worker"), job=[call("pay"), forever, call("pay")])
    async with Lives(system, cast, **shop.options | {"allow": ["pay"]}) as lives:
        lives.chat.run("go")
        chat = await lives.restart()
        spoil(lives.store, damage)
        result = await chat.resume().result
    assert (result.outcome, named in result.detail, shop.paid) == ("failed", True, [1]), result


@pytest.mark.guarantee("store.whole")
@virtual_time
async def test_a_spoilt_event_and_a_cursor_from_the_future_are_named(system):
    async with Lives(system, Model()) as lives:
        await lives.chat.run("go").result
        with pytest.raises(ValueError, match="from the future"):
            await anext(lives.chat.events("999"))
        spoil(lives.store, "UPDATE retinue2_lines SET data = x'7b' WHERE log = '.events' AND number = 2")
        with pytest.raises(TranscriptError, match="event 2 of 'c' is spoilt"):
            await anext(lives.chat.events())


@pytest.mark.guarantee("store.limits")
@virtual_time
async def test_what_is_past_a_limit_is_refused_by_name(system):
    async def dump() -> str:
        """Gives too much."""
        ran.append(1)
        return "x" * 64_000_001

    ran, flood = [], Reply("", tuple(ToolCall(str(n), "dump") for n in range(10_001)))
    async with Lives(system, model := Model(call("dump"), flood), tools=Tools(dump), allow=["dump"]) as lives:
        for refused in (lives.chat.send, lives.chat.run, lives.host.run):
            with pytest.raises(ValueError, match="16,000,001 characters, and the limit is 16,000,000"):
                refused("x" * 16_000_001)
        result = await lives.chat.send("go").result
    assert (result.reason, ran) == ("too-many-calls", [1])
    assert "the limit is 64,000,000" in model.seen("tool")[0].content


@pytest.mark.guarantee("durable.suspend")
@pytest.mark.parametrize("how", ["leave", "suspend"])
async def test_a_sync_tool_that_ends_within_the_grace_keeps_its_result(tmp_path, how):
    def pay() -> str:
        """Pays."""
        started.set()
        may_end.wait(30)
        return "receipt 7"

    started, may_end, model = threading.Event(), threading.Event(), Model(call("pay"))
    options = {"store": FileStore(tmp_path), "workspace": False, "tools": Tools(pay), "allow": ["pay"]}
    async with Host(model, **options) as host:
        run = await visit(host, lambda chat: chat.send("go"))
        await until(started.is_set)
        asyncio.get_running_loop().call_later(0.05, may_end.set)
        if how == "suspend":
            await host.suspend(30)
    assert ((await run.result).reason, len(model.requests)) == ("suspended", 1)
    async with Host(model, **options) as host:
        await (await host.resume_all())[0].result
    options["store"].close()
    assert [each.content for each in model.seen("tool")] == ["receipt 7"]


@pytest.mark.guarantee("tenant.apart")
@on_threads
async def test_one_runs_blocking_callback_holds_up_no_other_runs_prompt(system, tmp_path):
    async def decide(request):
        return await first(request) if "1" in request.arguments else first.releasing("once")(request)

    shop, first = Shop(), Pause("once")
    cast = Cast(a=[call("pay", amount=1)], b=[first.after(call("pay", amount=2))])
    async with Host(cast, system=system, root=tmp_path, **shop.options | {"on_permission": decide}) as host:
        for run in [host.run("a"), host.run("b")]:
            await run.result
    assert sorted(shop.paid) == [1, 2]


@virtual_time
async def test_rounds_that_came_with_the_prompt_count_neither_before_nor_after_a_restart(system):
    past = [Message("user", "go")]
    for id in "abc":
        past += [Message("assistant", "", (ToolCall(id, "nothing"),)), Message("tool", id, tool_call_id=id)]
    model, session = Model(call("first"), forever, call("second"), "Done."), CountingSession()
    run = AgentLoop([model], system=system, session=session, max_rounds=2).run(past)
    await standstill()
    core_of(run).suspend()
    await run.drained
    result = await AgentLoop([model], system=system, session=session, max_rounds=2).resume().result
    assert (result.outcome, result.text, result.tool_uses) == ("completed", "Done.", 2)


@on_threads
async def test_a_closed_host_is_freed_though_its_own_tools_refer_to_its_run(system, tmp_path):
    class Desk:
        async def look(self) -> str:
            """Looks."""
            return "nothing"

    desk, store = Desk(), FileStore(tmp_path, sync=False)
    async with Host(Model(), system=system, store=store, workspace=False, tools=Tools(desk.look)) as host:
        desk.run = host.run("go")
        await desk.run.drained
    store.close()
    watched = weakref.ref(desk)
    del desk, host
    await until(lambda: gc.collect() + 1 and watched() is None)


@pytest.mark.guarantee("durable.spend")
@virtual_time
async def test_a_suspend_is_stored_together_with_the_event_that_reports_its_spend(system):
    async with Lives(system, Cast(paid(call("nothing")), forever), "suspend") as lives:
        run = lives.chat.run("go")
        await standstill()
        lives.chat.suspend()
        core_of(run).transcript.writer.flush()  # a write that falls before the run's next step
        await run.result
    batches = [b"".join(line.data for line in batch.lines) for batch in lives.store.batches]
    assert [b'"run-ended"' in each for each in batches if b'"run-suspended"' in each] == [True]


@pytest.mark.parametrize("is_stopped", [False, True], ids=["a new run", "a stop and a resume"])
@virtual_time
async def test_an_answer_that_a_crash_kept_from_the_parent_still_names_its_agent(system, is_stopped):
    async def slow_review(child, result):
        await asyncio.sleep(3)

    cast = Cast(agent("job", "worker"), "Done.", job=["Found it."])
    async with Lives(system, cast, hooks=Hooks(child_ended=slow_review)) as lives:
        lives.chat.run("go")
        chat = await lives.restart()
        if is_stopped:
            assert await chat.stop("worker-1")
        await (chat.resume() if is_stopped else chat.run("Go on.")).result
        (answer,) = [each for each in chat.messages if each.role == "tool"]
        assert answer.content.startswith("Found it.\n") and agent_id_in(answer) == "worker-1"
