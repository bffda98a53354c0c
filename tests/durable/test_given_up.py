"""What is left of a run that the application cancels, replaces or takes back while it is not at work."""

import asyncio
import contextlib
import threading
from collections import Counter

import pytest

from retinue import Hooks, ToolRegistry, Tools, current_run
from retinue.backends import BackendError
from retinue.hosting.conversations.mail import as_item
from retinue.protocol import Subagent
from retinue.protocol.records import Posted, RunCancelled

from support.coded import led_by
from support.harness import (
    Model,
    call,
    forever,
    ignoring_cancels,
    on_threads,
    start,
    until,
    unwrapped,
    virtual_time,
)
from support.projects import Cast, agent
from support.replicas import Replicas, Shop, stored_events
from support.restarts import Lives, paid, standstill
from support.tenants import service


@pytest.mark.guarantee("durable.effects")
@pytest.mark.parametrize("is_set_aside", [False, True])
@virtual_time
async def test_a_repeatable_call_that_had_begun_is_not_said_never_to_have_run(system, is_set_aside):
    async def charge() -> str:
        """Charges."""
        await (current_run().delegate("worker", "job") if is_set_aside else forever())

    tools = {"tools": Tools(charge, safe_to_repeat=["charge"]), "allow": ["charge"]}
    async with Lives(system, Cast(call("charge"), "Yes.", job=[forever]), **tools) as lives:
        lives.chat.run("go")
        await standstill()
        if is_set_aside:
            lives.chat.send("Still there?")
        await (await lives.restart()).run("Something else.").result
        assert "outcome is unknown" in lives.heard() and "never ran" not in lives.heard()


@pytest.mark.guarantee("event.bound")
@virtual_time
async def test_a_child_that_is_stopped_in_its_sleep_has_its_last_event(system):
    model = Cast(agent("job", "worker"), "Done.", job=[call("pay")])
    async with Lives(system, model, **Shop().options) as lives:
        run = lives.chat.run("go")
        await standstill()
        await lives.chat.stop("worker-1")
        await run.result
        await lives.restart()
        await lives.chat.__aexit__()
        last = [each for each in await stored_events(lives.host) if each.type == "agent"][-1]
        assert (last.state, last.outcome) == ("done", "cancelled")


def ends_of(events):
    ends = (unwrapped(each) for each in events)
    return Counter(each.run_id for each in ends if each.type == "run-ended" and each.reason != "suspended")


async def slowly(*_):
    await asyncio.sleep(5)


@virtual_time
async def test_the_children_of_a_run_that_is_cancelled_in_its_sleep_end_as_cancelled(system):
    cast = Cast(agent("job", "worker"), job=[call("pay")])
    async with Lives(system, cast, **Shop().options) as lives:
        lives.chat.send("go")
        await standstill()
        assert await lives.chat.cancel()
        await lives.chat.send("Something else.").result
        ends = [each.payload for each in lives.chat.session.records() if each.type == "subagent-settled"]
        assert [each["outcome"] for each in ends] == ["cancelled"]
        assert "worker-1 was cancelled" in lives.heard()


@pytest.mark.guarantee("durable.told-once")
@virtual_time
async def test_a_run_that_a_new_one_has_replaced_does_not_come_back(system):
    model = Cast(agent("job", "worker"), "Done.", job=[forever, "Again."])
    async with Lives(system, model, hooks=Hooks(child_ended=slowly)) as lives:
        lives.chat.run("go")
        (await lives.restart()).run("Something else.")
        await standstill()  # the hook is looking at the old run's child
        await lives.chat.suspend()
        assert (await lives.chat.resume().result).outcome == "completed"
        await lives.chat.__aexit__()
        assert set(ends_of(await stored_events(lives.host)).values()) == {1}
        assert len(model["job"].requests) == 1


@pytest.mark.guarantee("durable.told-once")
@virtual_time
async def test_a_child_that_had_failed_before_a_restart_ends_once(system):
    model = Cast(agent("job", "worker"), "Done.", job=[RuntimeError("on purpose")])
    async with Lives(system, model, hooks=Hooks(child_ended=slowly)) as lives:
        lives.chat.run("go")
        await lives.resumed()
        await lives.chat.__aexit__()
        events = await stored_events(lives.host)
        assert list(ends_of(each for each in events if isinstance(each, Subagent)).values()) == [1]


@pytest.mark.guarantee("context.rewind")
@virtual_time
async def test_taking_back_an_unread_message_leaves_no_call_without_a_result(system):
    model, shop = Model(call("pay"), "Done."), Shop()
    async with Replicas(system, model, **shop.options) as replicas:
        first, poster = await replicas.host(), await replicas.host(worker=True, max_active=0)
        async with first.conversation(id="c") as chat:
            chat.run("go")
            await standstill()
        async with poster.conversation(id="c", keep_running=True) as chat:
            await chat.cancel()
            unread = chat.send("Oops.")
            await standstill()
            await chat.rewind()
            assert (await asyncio.wait_for(unread.result, 60)).outcome == "cancelled"
        async with first.conversation(id="c") as chat:
            await chat.run("Go on.").result
    assert [each.role for each in model.requests[-1].messages[1:]] == ["user", "assistant", "tool", "user"]


@pytest.mark.guarantee("context.rewind")
@virtual_time
async def test_a_rewind_leaves_nothing_to_resume(system):
    async with Lives(system, model := Model(forever, "Second.")) as lives:
        lives.chat.run("First.")
        await standstill()
        await lives.chat.cancel()
        await lives.chat.run("Second.").result
        await lives.chat.rewind()
        assert (await lives.chat.resume().result).reason == "no-prompt"
        assert len(model.requests) == 2


@pytest.mark.guarantee("durable.suspend")
@virtual_time
async def test_a_closing_host_waits_for_what_its_worker_has_just_taken_up(system):
    async def linger(request):
        try:
            await forever()
        finally:
            await asyncio.sleep(1)

    async with Replicas(system, Model(linger)) as replicas:
        async with (await replicas.host(worker=True, max_active=0)).conversation(id="c") as chat:
            chat.send("go")
        taken, claim_due = asyncio.Event(), replicas.store.claim_due
        replicas.store.claim_due = lambda *given: (claim_due(*given), taken.set())[0]
        async with replicas.make(worker=True):
            await taken.wait()
        assert not replicas.is_held()


@pytest.mark.guarantee("durable.spend")
@virtual_time
async def test_a_rewind_after_a_replaced_run_loses_no_childs_spend(system):
    model = Cast(paid(agent("job", "worker")), paid("Done."), job=[paid(call("unknown")), forever])
    async with Lives(system, model, hooks=Hooks(child_ended=slowly)) as lives:
        lives.chat.run("go")
        (await lives.restart()).run("Something else.")
        await (await lives.restart()).rewind()
        assert (await lives.chat.run("go").result).spent.total_tokens == 300


@pytest.mark.guarantee("tenant.nested")
@virtual_time
async def test_what_a_tools_own_run_had_spent_counts_after_a_crash(system):
    async def consult() -> str:
        """Consults."""
        return (await start(None, paid(call("unknown")), forever).result).text

    model = Model(paid(call("consult")), paid("Done."))
    async with Lives(system, model, tools=Tools(consult), allow=["consult"]) as lives:
        lives.chat.run("go")
        assert (await lives.resumed()).spent.total_tokens == 300


@pytest.mark.guarantee("durable.told-once")
@pytest.mark.parametrize("between", [[], [Posted(id="m", text="More.")]], ids=["nothing", "a message"])
@virtual_time
async def test_two_cancels_in_the_mailbox_end_a_run_once(system, between):
    async with Lives(system, Model(forever)) as lives:
        run = lives.chat.run("go")
        await standstill()
        for mail in (RunCancelled(), *between, RunCancelled()):
            lives.store.post("c", as_item(mail))
        await run.result
        await lives.chat.__aexit__()
        assert ends_of(await stored_events(lives.host))[run.id] == 1


@pytest.mark.guarantee("fleet.later")
@on_threads
async def test_a_timeout_counts_while_a_session_waits_for_a_thread_to_close(system, tmp_path):
    is_busy, has_timed_out, shop = threading.Event(), threading.Event(), Shop(0.2, "None came.")

    def block() -> None:
        """Blocks."""
        is_busy.set()
        has_timed_out.wait(5)

    model = Cast([agent("one", "worker"), agent("two", "worker")], one=[call("block")], two=[call("build")])
    options = {
        "tools": ToolRegistry(shop.options["tools"], Tools(block)),
        "allow": ["block", "build"],
        "store": None,
    }
    hooks = Hooks(after_tool=lambda made, _: has_timed_out.set() if made.name == "build" else None)
    host = service(model, system, hooks=hooks, **options)
    async with host, host.conversation(session=tmp_path / "s.jsonl") as chat:
        chat.run("go")
        await until(lambda: is_busy.is_set() and shop.keys)
    assert has_timed_out.is_set()


@pytest.mark.guarantee("loop.well-formed")
@pytest.mark.parametrize("cancels", [False, True], ids=["replaced", "cancelled"])
@virtual_time
async def test_a_suspended_run_that_will_not_drain_leaves_no_call_open(system, cancels):
    released = asyncio.Event()

    async def stubborn() -> None:
        """Ignores cancels."""
        await ignoring_cancels(released)

    model = Model(call("stubborn"), "Done.")
    async with Lives(system, model, "suspend", tools=Tools(stubborn), allow=["stubborn"]) as lives:
        lives.chat.run("go")
        await lives.restart()
        if cancels:
            await lives.chat.cancel()
        await lives.chat.run("Something else.").result
        released.set()
    assert [each.role for each in model.requests[-1].messages[1:]] == ["user", "assistant", "tool", "user"]


@pytest.mark.guarantee("cancel.cascade")
@pytest.mark.parametrize("end", ["cancel", "suspend"])
@pytest.mark.parametrize("hook", ["before_prompt", "before_request", "before_tool"])
@virtual_time
async def test_nothing_starts_after_a_stop_that_a_hook_has_swallowed(system, hook, end):
    async def swallow(_):
        with contextlib.suppress(asyncio.CancelledError):
            await forever()

    async def lead(run, prompt):
        shop.paid.append("by code")

    shop, model = Shop(), Model(call("pay"))
    options = shop.options | {"hooks": Hooks(**{hook: swallow}), "allow": ["pay"]}
    async with Lives(system, model, **options | (led_by(lead) if hook == "before_prompt" else {})) as lives:
        lives.chat.run("go")
        await standstill()
        await getattr(lives.chat, end)()
        await standstill()
    assert (shop.paid, len(model.requests)) == ([], hook == "before_tool")


@pytest.mark.guarantee("durable.suspend")
@virtual_time
async def test_a_suspend_ends_a_run_whose_backend_turns_the_cancel_into_a_failure(system):
    async def mistake(request):
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        return BackendError("the connection was closed", kind="transient")

    async with Lives(system, model := Model(mistake)) as lives:
        lives.chat.run("go")
        await standstill()
        await asyncio.wait_for(lives.chat.suspend(), 60)
    assert len(model.requests) == 1


@pytest.mark.guarantee("context.rewind")
@virtual_time
async def test_a_reply_that_comes_after_its_turn_was_taken_back_is_billed(system):
    released = asyncio.Event()

    async def late(request):
        await ignoring_cancels(released)
        return paid("Late.")

    async with Lives(system, Cast(agent("job", "worker"), paid("Done."), job=[late])) as lives:
        lives.chat.run("go")
        await standstill()
        await lives.chat.cancel()
        await asyncio.sleep(100)
        await lives.chat.rewind()
        released.set()
        await standstill()
        assert (await lives.chat.run("go").result).spent.total_tokens == 200
