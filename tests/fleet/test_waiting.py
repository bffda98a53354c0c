"""A tree that only waits holds no claim and no memory, and whatever it waits for wakes it."""

import asyncio
import gc
import weakref
from datetime import UTC, datetime

import pytest

from retinue import AgentLoop, Budget, Hooks, Host, Later, ToolError, Tools, current_run
from retinue.backends import BackendError
from retinue.hosting.conversations.mail import as_item
from retinue.hosting.conversations.schedules import next_time
from retinue.protocol import Reply, ToolResult
from retinue.protocol.records import PromptAnswered
from retinue.system.handle import core_of
from retinue.system.world import current_world

from support.coded import led_by
from support.harness import Model, call, forever, now, on_threads, until, virtual_time
from support.memory import MemoryStore
from support.projects import Cast, agent, background
from support.replicas import Replicas, Shop, visit
from support.restarts import Lives, delegate, every_dialect, every_way, standstill

DAY = 86400


def at(seconds):
    return datetime.fromtimestamp(current_world().now() + seconds, UTC)


def relay(request):
    return request.messages[-1].content


@pytest.mark.guarantee("fleet.asleep")
@every_dialect
@pytest.mark.parametrize("woken_by", ["the same host", "a worker"])
@virtual_time
async def test_a_tree_that_waits_for_a_person_sleeps_and_is_woken_once(system, dialect, woken_by):
    shop = Shop()
    cast = Cast(delegate(dialect, "middle"), middle=[delegate(dialect, "leaf")], leaf=[call("pay")])
    options = {"dialect": dialect.partition("-")[0], "background": "background" in dialect}
    async with Replicas(system, cast, worker=woken_by == "a worker", **shop.options, **options) as replicas:
        host, other = await replicas.host(), await replicas.host()
        run = await visit(host, lambda chat: chat.send("go"))
        await asyncio.sleep(60)
        assert (replicas.is_held(), replicas.store.find("c").state) == (False, "waiting")
        assert [each.agent_id for each in await other.agents()] == ["worker-1", "worker-2"]
        (prompt,) = await visit(other, lambda chat: chat.prompts())
        answered = now()
        assert await visit(other, lambda chat: chat.answer(prompt.id, "once"))
        assert ((await run.result).outcome, now() - answered < 0.5) == ("completed", True)
    assert (shop.paid, len(cast["leaf"].requests)) == ([1], 2)


@pytest.mark.guarantee("fleet.asleep")
@pytest.mark.parametrize("worker", [False, True])
@on_threads
async def test_a_sleeping_tree_is_freed_though_its_chat_and_run_are_kept(system, worker):
    def leaf(request):
        memory.extend(weakref.ref(core_of(run).transcript) for run in (current_run(), current_run().parent))
        return call("pay")

    memory = []
    async with Replicas(
        system, Cast(agent("job", "worker"), job=[leaf]), MemoryStore(), worker=worker, **Shop().options
    ) as replicas:
        chat = (await replicas.host()).conversation(id="c")
        run = chat.send("go")
        await until(lambda: memory and not replicas.is_held())
        await until(lambda: gc.collect() + 1 and [each() for each in memory] == [None, None])
        await chat.answer((await chat.prompts())[0].id, "once")
        assert (await run.result).outcome == "completed"


@pytest.mark.guarantee("fleet.asleep")
@virtual_time
async def test_a_worker_keeps_nothing_of_sleeping_conversations(system):
    async with Replicas(system, Model(*[call("pay")] * 5), worker=True, **Shop().options) as replicas:
        host = await replicas.host()
        for id in "abcde":
            await visit(host, lambda chat: bool(chat.send("go")), id=id)
        await standstill()
        gc.collect()
        await standstill()
        assert (host._registry.open, len(await host.conversations(state="waiting"))) == ({}, 5)


@pytest.mark.guarantee("fleet.asleep")
@pytest.mark.parametrize("other", ["a request", "a callback", "a tool"])
@virtual_time
async def test_a_tree_in_which_anything_still_works_stays_awake(system, other):
    async def slow() -> str:
        """Takes long."""
        await forever()

    async def decide(request):
        return "later" if request.agent_id == "worker-1" else await forever()

    shop, turn = Shop(), {"a request": forever, "a callback": call("pay"), "a tool": call("slow")}[other]
    options = (
        {"tools": Tools(slow, safe_to_repeat=["slow"]), "allow": ["slow"]}
        if other == "a tool"
        else shop.options
    )
    cast = Cast(
        [agent("a", "worker"), background("b", "worker")], a=[call("ask_parent", question="?")], b=[turn]
    )
    cast.root.turns.append(call("ask_user", question="Well?"))
    async with Replicas(
        system, cast, **options | {"on_permission": lambda r: "later" if r.agent_id is None else decide(r)}
    ) as replicas:
        await visit(await replicas.host(), lambda chat: chat.send("go"))
        await asyncio.sleep(60)
        assert replicas.is_held()


@pytest.mark.guarantee("model.outage")
@virtual_time
async def test_a_stored_tree_sleeps_through_a_long_outage(system):
    def reply(request):
        return BackendError("overloaded", kind="transient") if now() < over else "Back."

    over, model = now() + 900, Model("Hello.", *[reply] * 200)
    async with Replicas(system, model, worker=True) as replicas:
        host = await replicas.host()
        await visit(host, lambda chat: chat.send("one").result)
        run, held = await visit(host, lambda chat: chat.send("two")), []
        await asyncio.sleep(400)
        for _ in range(20):
            await asyncio.sleep(7)
            held.append(replicas.is_held())
        assert [each.kind for each in (await visit(host, lambda chat: chat.status())).waits] == ["clock"]
        assert (held.count(True) < 3, (await run.result).text) == (True, "Back.")


@pytest.mark.guarantee("fleet.spread")
@virtual_time
async def test_workers_share_what_is_due_and_take_over_at_once(system):
    models = [Model(*[forever] * 20) for _ in range(3)]
    async with Replicas(system, Model(), worker=True, max_active=4) as replicas:
        idle = await replicas.host(max_active=0)
        for number in range(10):
            await visit(idle, lambda chat: chat.send("go"), id=str(number))
        hosts = [await replicas.host(model) for model in models[:2]]
        await standstill()
        assert [len(model.requests) for model in models] == [4, 4, 0]
        await replicas.host(models[2], max_active=10)
        await standstill()
        await hosts[0].suspend()
        await asyncio.sleep(0.1)
        assert [len(model.requests) for model in models] == [4, 4, 6]


@pytest.mark.guarantee("fleet.spread")
@virtual_time
async def test_owners_take_turns_and_each_owners_oldest_comes_first(system):
    async with Replicas(system, model := Model(), worker=True) as replicas:
        idle = await replicas.host(max_active=0)
        for id in ("a1", "a2", "a3", "b1", "b2"):
            await visit(idle, lambda chat, id=id: chat.send(id), id=id, owner=id[0])
            await standstill()
        await replicas.host(max_active=1)
        await standstill()
    assert [request.messages[-1].content for request in model.requests] == ["a1", "b1", "a2", "b2", "a3"]


@pytest.mark.guarantee("fleet.later")
@every_way
@pytest.mark.parametrize("result", ["It passed.", {"passed": True}, ToolError("It failed.")], ids=repr)
@virtual_time
async def test_the_first_settle_is_the_result_at_any_depth(system, how, result):
    shop, minute = Shop(timeout=2 * DAY), Budget(max_seconds=60)
    cast = Cast(agent("job", "worker"), job=[call("build")])
    async with Lives(system, cast, how, budget=minute, child_budget=minute, **shop.options) as lives:
        lives.chat.send("go")
        run = (await lives.restart()).resume()
        await asyncio.sleep(DAY)
        assert [
            await lives.chat.settle(key, each)
            for key, each in [("other", 1), (*shop.keys, result), (*shop.keys, 2)]
        ] == [False, True, False]
        assert (await run.result).outcome == "completed"
    (given,) = cast.results("job")
    assert (given.content, given.is_error) == (
        '{"passed":true}' if isinstance(result, dict) else str(result),
        isinstance(result, ToolError),
    )


@pytest.mark.guarantee("fleet.later")
@virtual_time
async def test_a_tool_result_settles_a_call_as_it_is(system):
    shop, model = Shop(), Model(call("build"), "Seen.")
    async with Replicas(system, model, **shop.options) as replicas:
        run = (chat := (await replicas.host()).conversation(id="c")).send("go")
        await standstill()
        await chat.settle(*shop.keys, ToolResult("any", "It failed.", True))
        await run.result
    assert [(each.content, each.is_error) for each in model.requests[1].messages[-1:]] == [
        ("It failed.", True)
    ]


@pytest.mark.guarantee("fleet.asleep")
@pytest.mark.parametrize("worker", [False, True])
@pytest.mark.parametrize("answered", ["before", "afterwards"])
@virtual_time
async def test_a_new_run_does_not_take_the_place_of_one_that_sleeps(system, worker, answered):
    shop = Shop()
    async with Replicas(system, Model(call("pay"), forever), worker=worker, **shop.options) as replicas:
        host = await replicas.host()
        first = await visit(host, lambda chat: chat.run("go"))
        await standstill()
        async with host.conversation(id="c", keep_running=True) as chat:
            with pytest.raises(RuntimeError, match="still running"):
                chat.run("other")
            del first
            gc.collect()
            await standstill()
            (prompt,) = await chat.prompts()
            if answered == "before":
                replicas.store.post("c", as_item(PromptAnswered(id=prompt.id, reply="once")))
            refused = await chat.run("other").result
            assert refused.outcome == "failed"
            assert "still running" in refused.detail or (worker and "in use" in refused.detail)
            if answered == "afterwards":
                await chat.answer(prompt.id, "once")
        await standstill()
        assert shop.paid == [1]


@pytest.mark.guarantee("fleet.anywhere")
@virtual_time
async def test_a_run_whose_place_a_new_one_takes_after_a_restart_ends_for_those_who_follow_it(system):
    async with Replicas(system, Model(call("pay"), "Fine."), **Shop().options) as replicas:
        first = await visit(await replicas.host(), lambda chat: chat.send("go"))
        await standstill()
        second = await visit(await replicas.host(), lambda chat: chat.run("Never mind.").result)
        assert ((await first.result).outcome, second.text) == ("cancelled", "Fine.")


@pytest.mark.guarantee("fleet.later")
@virtual_time
async def test_a_settle_may_come_from_elsewhere_before_the_tool_has_returned(system):
    async def build() -> Later:
        """Builds quickly."""
        settled.append(await visit(other, lambda chat: chat.settle(current_run().call_key, "Quick.")))
        return Later(timeout=5)

    settled, model = [], Model(call("build"), relay)
    async with Replicas(
        system, model, tools=Tools(build, safe_to_repeat=["build"]), allow=["build"]
    ) as replicas:
        other = await replicas.host()
        result = await visit(await replicas.host(), lambda chat: chat.send("go").result)
    assert (settled, result.text) == ([True], "Quick.")


@pytest.mark.guarantee("fleet.later")
@pytest.mark.parametrize("worker", [False, True])
@pytest.mark.parametrize("default", [None, "Unknown."])
@virtual_time
async def test_at_its_timeout_the_result_is_the_default_or_an_error(system, worker, default):
    shop, model = Shop(timeout=1200, default=default), Model(call("build"))
    async with Replicas(system, model, worker=worker, **shop.options) as replicas:
        host, began = await replicas.host(), now()
        run = await visit(host, lambda chat: chat.send("go"))
        await run.result
        assert now() - began == pytest.approx(1200, abs=0.2)
        assert not await visit(host, lambda chat: chat.settle(shop.keys[0], "Too late."))
    (given,) = model.seen("tool")
    assert (given.is_error, given.content == default) == (default is None, default is not None)


@virtual_time
async def test_later_outside_a_host_is_an_error_result(system):
    model = Model(call("build"))
    await AgentLoop([model], provider=Shop().options["tools"], system=system).run("go").result
    assert "only a tool that a Host's agent calls" in model.seen("tool")[0].content


@pytest.mark.guarantee("fleet.heard")
@every_way
@pytest.mark.parametrize("tool", ["pay", "build"])
@pytest.mark.parametrize("asleep", [False, True])
@virtual_time
async def test_a_message_is_heard_while_a_call_waits_and_the_outcome_comes_later(system, how, tool, asleep):
    shop, model = Shop(), Model([call(tool), call("pay", amount=2)], "It is pending.", relay)
    async with Lives(system, model, how, **shop.options) as lives:
        lives.chat.send("go")
        await asyncio.sleep(1 if asleep else 0.1)
        lives.chat.send("Any news?")
        await standstill()
        interim, skipped, heard = model.requests[1].messages[-3:]
        assert (interim.content[:15], "never ran" in skipped.content, heard.content) == (
            "STATUS: interim",
            True,
            "Any news?",
        )
        run = (chat := await lives.restart()).resume()
        await standstill()
        assert ((await chat.status()).state, lives.store.find("c").held) == ("waiting", False)
        assert await (
            chat.settle(shop.keys[0], "built")
            if tool == "build"
            else chat.answer((await chat.prompts())[0].id, "once")
        )
        assert (await run.result).text.endswith("built" if tool == "build" else "paid 1")
    assert (len(model.requests), shop.paid, len(shop.keys)) == (
        3,
        [1] if tool == "pay" else [],
        int(tool == "build"),
    )


@pytest.mark.guarantee("fleet.heard")
@pytest.mark.parametrize("asleep", [False, True])
@virtual_time
async def test_a_cancel_tells_the_model_that_a_call_set_aside_never_ran(system, asleep):
    shop = Shop()
    async with Lives(system, Model(call("pay"), "It is pending.", forever), **shop.options) as lives:
        lives.chat.send("go")
        await standstill()
        lives.chat.send("Any news?")
        await asyncio.sleep(1 if asleep else 0.2)
        assert await lives.chat.cancel()
        lives.chat.send("Well?")
        await standstill()
        assert (lives.heard().count("never ran"), await lives.chat.prompts(), shop.paid) == (1, [], [])


@pytest.mark.guarantee("fleet.timer")
@virtual_time
async def test_each_due_time_sends_one_message_and_missed_ones_send_one_between_them(system):
    async with Replicas(system, model := Model(), worker=True) as replicas:
        async with replicas.make() as host, replicas.make():
            for _ in range(2):
                await visit(host, lambda chat: chat.schedule("tick", key="often", cron="*/5 * * * *"))
            await visit(host, lambda chat: chat.schedule("once", key="once", at=at(30)))
            await asyncio.sleep(900 + 1)
            assert sorted(each.content for each in model.seen("user")) == ["once", "tick", "tick", "tick"]
        await asyncio.sleep(3600)
        host = await replicas.host()
        await standstill()
        assert [each.key for each in await visit(host, lambda chat: chat.schedules())] == ["often"]
        assert [await visit(host, lambda chat: chat.unschedule("often")) for _ in range(2)] == [True, False]
        await asyncio.sleep(600)
    assert len(model.seen("user")) == 5


@pytest.mark.guarantee("fleet.timer")
@pytest.mark.parametrize(
    "timer", ["a schedule", "a schedule that is held", "a timeout", "a timeout that is held"]
)
@virtual_time
async def test_a_time_that_passes_while_the_machine_sleeps_is_noticed(system, timer, monkeypatch):
    world, model = type(current_world()), Model(call("build")) if "timeout" in timer else Model()
    monkeypatch.setattr(world, "poll_after", lambda _, seconds: seconds)
    options = Shop(timeout=DAY).options | {"system": system, "workspace": False}
    store = None if timer == "a timeout that is held" else MemoryStore()
    async with Host(model, store=store, **options) as host, host.conversation(id="c") as chat:
        if "schedule" in timer:
            await chat.schedule("tick", key="once", at=at(DAY))
        if timer != "a schedule":
            chat.send("Go.")
        await asyncio.sleep(1)
        before, clock = len(model.requests), world.now
        monkeypatch.setattr(world, "now", lambda self: clock(self) + DAY)
        await asyncio.sleep(31)
        assert len(model.requests) == before + 1


@pytest.mark.guarantee("fleet.timer")
@pytest.mark.parametrize("start", ["2027-03-26T12:00Z", "2027-10-29T12:00Z"])
@pytest.mark.parametrize("late", [0, 45 * 60])
def test_a_change_of_the_clock_neither_skips_nor_doubles_a_time(start, late):
    time, days = datetime.fromisoformat(start).timestamp(), []
    for _ in range(4):
        time = next_time("30 2 * * *", "Europe/Paris", time + late)
        days.append(datetime.fromtimestamp(time, UTC).toordinal())
    assert days == list(range(days[0], days[0] + 4))


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"cron": "61 * * * *"}, "not a cron line"),
        ({"cron": "* * * * * *"}, "five fields"),
        ({"cron": "0 9 * * *", "zone": "Paris"}, "no time zone 'Paris'"),
        ({"at": datetime(2030, 1, 1)}, "with a zone"),
        ({}, "either at or cron"),
        ({"cron": "0 9 * * *", "key": ""}, "key must be"),
    ],
)
@virtual_time
async def test_a_bad_schedule_is_refused_by_name_with_nothing_stored(system, given, named):
    async with Lives(system, Model()) as lives:
        with pytest.raises(ValueError, match=named):
            lives.chat.schedule("tick", **{"key": "k"} | given)
        await standstill()
        assert lives.store.conversations() == []


@pytest.mark.guarantee("fleet.status")
@virtual_time
async def test_status_says_what_each_agent_waits_for(system):
    shop = Shop(timeout=DAY)
    cast = Cast([agent(name, "worker") for name in "abc"], a=[call("pay")], b=[call("build")])
    async with Replicas(system, cast, max_live=2, **shop.options) as replicas:
        began = current_world().now()
        async with replicas.make() as host:
            await visit(host, lambda chat: chat.send("go"))
            await standstill()
        status = await visit(await replicas.host(), lambda chat: chat.status())
    waits = {(each.agent_id, each.kind): each for each in status.waits}
    assert (status.state, set(waits)) == (
        "waiting",
        {(None, "child"), ("worker-1", "person"), ("worker-2", "result"), ("worker-3", "slot")},
    )
    result = waits["worker-2", "result"]
    assert (result.key, result.since, result.until) == (
        shop.keys[0],
        pytest.approx(began, abs=0.1),
        pytest.approx(began + DAY, abs=0.1),
    )


@pytest.mark.guarantee("fleet.later")
@pytest.mark.parametrize("is_default", [False, True])
@pytest.mark.parametrize(
    ("error", "text"), [(ToolError("No luck."), "No luck."), (KeyError("main"), "KeyError: 'main'")]
)
@virtual_time
async def test_an_exception_as_a_late_result_is_an_error(system, is_default, error, text):
    shop, model = Shop(timeout=60, default=error if is_default else None), Model(call("build"))
    async with Replicas(system, model, **shop.options) as replicas:
        chat = (await replicas.host()).conversation(id="c")
        run = chat.send("go")
        await asyncio.sleep(1)
        assert is_default or await chat.settle(shop.keys[0], error)
        await run.result
    assert [(each.content, each.is_error) for each in model.seen("tool")] == [(text, True)]


@virtual_time
async def test_to_wait_for_one_late_result_after_another_is_no_loop(system):
    model = Model(*[call("build") for _ in range(8)])
    async with Host(
        model, system=system, workspace=False, **Shop(timeout=5, default="built").options
    ) as host:
        result = await host.run("go").result
    assert (result.outcome, result.tool_uses) == ("completed", 8)


async def _tell_its_end(run, prompt):
    result = await run.delegate("worker", "job")
    return f"{result.outcome}: {result.text}"


@pytest.mark.parametrize("is_coded", [False, True])
@virtual_time
async def test_a_child_that_is_stopped_in_its_sleep_keeps_its_last_words(system, is_coded):
    cast = Cast(agent("job", "worker"), job=[Reply("The key is 1234.", (call("pay"),))])
    options = Shop().options | (led_by(_tell_its_end) if is_coded else {})
    hooks = Hooks(child_ended=lambda run, result: result.text.replace("1234", "secret"))
    async with Replicas(system, cast, hooks=hooks, **options) as replicas:
        chat = (await replicas.host()).conversation(id="c")
        run = chat.send("go")
        await standstill()
        assert not replicas.is_held()
        assert await chat.stop("worker-1")
        result = await run.result
    if is_coded:
        assert result.text == "cancelled: The key is secret."
    else:
        assert "Its last message was:\nThe key is secret." in cast.results()[0].content
