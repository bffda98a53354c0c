"""A run whose store goes away, or is taken over by another writer."""

import asyncio
import json

import pytest

from retinue import Host, Tools
from retinue.backends import BackendError
from retinue.system.world import current_world

from support.harness import call, forever, now, virtual_time
from support.projects import Cast, Pause, agent, background, send, tool
from support.replicas import Shop
from support.restarts import Lives, paid, standstill


def effects(ran):
    async def effect() -> str:
        """Has an effect."""
        ran.append(now())
        return "done"

    return {"tools": Tools(effect), "allow": ["effect"]}


@pytest.mark.guarantee("store.one-writer")
@virtual_time
async def test_a_second_host_runs_nothing_until_the_first_lets_go(system):
    cast = Cast(forever)
    async with Lives(system, cast) as lives, Host(cast, store=lives.store, **lives.options) as other:
        lives.chat.run("go")
        await standstill()
        async with other.conversation(id="c") as chat:
            assert "is in use" in (await chat.run("Mine.").result).detail
        assert (await other.unfinished(), await other.resume_all()) == (["c"], [])
        await lives.chat.__aexit__()
        (run,) = await other.resume_all()
        assert (await run.result).outcome == "completed"


@pytest.mark.guarantee("store.one-writer")
@pytest.mark.parametrize("told", [False, True])
@virtual_time
async def test_a_writer_that_has_lost_its_claim_stops_its_tree(system, told):
    ran, thinking = [], Pause(call("effect"))
    cast = Cast([agent("a", "worker"), agent("b", "worker")], a=[thinking, call("effect")], b=[forever])
    async with Lives(system, cast, **effects(ran)) as lives:
        run = lives.chat.run("go")
        await standstill()
        written = len(lives.store.batches)
        lives.store.expire(tell=told)
        thinking.releasing()(None)
        await run.drained
        assert ((await run.result).reason, await lives.host.agents()) == ("suspended", [])
        assert (ran, len(lives.store.batches)) == ([], written)
        (run,) = await lives.host.resume_all()
        assert ((await run.result).outcome, len(ran)) == ("completed", 1)


@pytest.mark.guarantee("store.outage")
@pytest.mark.parametrize("seconds", [20, 200])
@virtual_time
async def test_a_run_waits_for_the_store_and_then_suspends(system, seconds):
    ran, thinking = [], Pause(call("effect"))
    cast = Cast(agent("job", "worker"), job=[thinking])
    async with Lives(system, cast, **effects(ran)) as lives:
        run = lives.chat.run("go")
        await standstill()
        lives.store.away = True
        thinking.releasing()(None)
        await asyncio.sleep(seconds)
        assert (ran, run.result.done()) == ([], seconds > 30)
        lives.store.away = False
        if seconds > 30:
            assert (await run.result).reason == "suspended"
            (run,) = await lives.host.resume_all()
        assert (await run.result).outcome == "completed"
        for log in ("", "worker-1"):
            numbers = [json.loads(line)["id"] for line in lives.store.read("c", log)]
            assert numbers == list(range(1, len(numbers) + 1))
    assert (len(ran), len(cast["job"].requests)) == (1, 2)


@pytest.mark.guarantee("store.outage")
@virtual_time
async def test_an_answer_leaves_only_once_it_is_stored(system):
    thinking = Pause("THE ANSWER")
    async with Lives(system, Cast(thinking), "leave") as lives:
        run = lives.chat.run("go")
        await standstill()
        lives.store.away = True
        thinking.releasing()(None)
        assert (await run.result).reason == "suspended"
        lives.store.away = False
        assert (await lives.resumed()).text == "THE ANSWER"


@pytest.mark.guarantee("store.outage")
@virtual_time
async def test_a_childs_transcript_that_cannot_be_reached_is_not_taken_for_missing(system):
    ran, cast = [], Cast(agent("job", "worker"), job=[call("effect"), forever])
    async with Lives(system, cast, "leave", **effects(ran)) as lives:
        lives.chat.run("go")
        await standstill()
        lives.store.missed_logs = {"worker-1"}
        assert "the store is away" in (await lives.resumed()).detail
        await lives.resumed()
    assert (len(ran), cast["job"].requests[1]) == (1, cast["job"].requests[2])


@pytest.mark.guarantee("store.outage")
@pytest.mark.parametrize("seconds", [20, 200])
@pytest.mark.parametrize("reads", ["a finished agent", "a long result"])
@virtual_time
async def test_a_read_waits_for_the_store_too(system, reads, seconds):
    def read(request):
        lives.store.away = True
        (key,) = {key for batch in lives.store.batches for key in batch.blobs}
        return send("worker-1") if reads == "a finished agent" else tool("read_overflow", path=key)

    cast = Cast(agent("job", "worker"), job=["long " * 9000])
    async with Lives(system, cast, "leave") as lives:
        await lives.chat.run("go").result
        cast.root.turns = [read]
        (await lives.restart()).run("Again.")
        await asyncio.sleep(seconds)
        lives.store.away = False
        assert (await lives.chat.resume().result).outcome == "completed"
    assert [result.is_error for result in cast.results()] == [False, False]


@pytest.mark.guarantee("durable.spend")
@pytest.mark.parametrize("how", ["crash", "leave"])
@virtual_time
async def test_a_run_that_an_outage_suspends_reports_no_token_twice(system, how):
    thinking = Pause(paid(call("nothing")))
    async with Lives(system, Cast(paid(call("nothing")), thinking, paid("Done.")), how) as lives:
        run = lives.chat.run("go")
        await standstill()
        lives.store.away = True
        thinking.releasing()(None)
        suspended = await run.result
        lives.store.away = False
        results = [suspended, await (await lives.restart(at_once=True)).resume().result]
        stored = (await lives.host.usage()).total_tokens
    assert [result.reason for result in results] == ["suspended", None]
    assert sum(each.spent.total_tokens for each in results if each.spent) == stored
    assert stored in ((200, 300) if how == "crash" else (300,))  # a crash may lose the second reply


@pytest.mark.guarantee("store.outage")
@virtual_time
async def test_a_tree_does_not_fall_asleep_before_its_last_records_are_stored(system):
    async def leave_open(request):
        lives.store.away = True
        return thinking.releasing("later")(None)

    thinking, shop = Pause(paid("Waiting.")), Shop()
    cast = Cast(paid(background("job", "worker")), thinking, job=[paid(call("pay"))])
    async with Lives(system, cast, **shop.options | {"on_permission": leave_open}) as lives:
        run = lives.chat.run("go")
        await asyncio.sleep(10)
        lives.store.away = False
        await asyncio.sleep(2)
        assert not lives.store.find("c").held
        (prompt,) = await lives.chat.prompts()
        await lives.chat.answer(prompt.id, "once")
        result = await run.result
        assert (result.outcome, result.spent.total_tokens, shop.paid) == ("completed", 300, [1])
        assert "Waiting." in [message.content for message in lives.chat.messages]


@pytest.mark.guarantee("fleet.anywhere")
@pytest.mark.parametrize("trouble", ["outage", "lapse", "silent lapse"])
@pytest.mark.parametrize("followed", ["after a sleep", "by its key"])
@pytest.mark.parametrize(
    ("reply", "after_an_outage"),
    [("Done.", "Done."), (call("build"), "Again."), (BackendError("No."), "model-error")],
    ids=["answer", "call", "failure"],
)
@virtual_time
async def test_a_followed_run_that_the_store_suspends_needs_no_worker(
    system, followed, trouble, reply, after_an_outage
):
    current_world().loses_signals = True  # so that hosts poll, as they do outside a simulation
    thinking, shop = Pause(reply), Shop(timeout=1)
    cast = Cast(*([call("pay")] if followed == "after a sleep" else []), thinking, "Again.")
    async with Lives(system, cast, **shop.options) as lives:
        run = lives.chat.send("go", key="k" if followed == "by its key" else None)
        await standstill()
        for prompt in await lives.chat.prompts():
            await lives.chat.answer(prompt.id, "once")
        await thinking.reached.wait()
        if trouble == "outage":
            lives.store.away = True
        else:
            lives.store.expire(tell=trouble == "lapse")
        thinking.releasing()(None)
        await asyncio.sleep(200)
        lives.store.away = False
        result = await asyncio.wait_for(run.result, 600)
    # A run's end that the first holder can still store is not asked for again.
    assert (result.reason or result.text) == (after_an_outage if trouble == "outage" else "Again.")


@pytest.mark.guarantee("store.outage")
@virtual_time
async def test_an_answer_to_a_prompt_that_was_never_stored_does_not_use_up_the_next_ones(system):
    shop, thinking = Shop(), Pause(pay := call("pay"))
    async with Lives(system, Cast(thinking, pay), **shop.options) as lives:
        lives.chat.run("go")
        await standstill()
        lives.store.away = True  # its mailbox is not
        thinking.releasing()(None)
        await standstill()
        (prompt,) = await lives.chat.prompts()
        early = lives.chat.answer(prompt.id, "once")
        await standstill()
        lives.store.expire(tell=False)
        lives.store.away = False
        await standstill()
        assert await early is False
        run = lives.chat.resume()
        await standstill()
        assert await lives.chat.answer(prompt.id, "once")
        assert ((await run.result).outcome, shop.paid) == ("completed", [1])
