"""`send`, stopping one agent, and a hold that leaves the run going."""

import asyncio

import pytest

from retinue import Budget, Hooks, Tools
from retinue.protocol import Reply, Spent
from retinue.testing import Scripted, any_moment, simulate

from support.harness import Model, everywhere, task, wait
from support.memory import MemoryStore
from support.projects import Cast, Pause, tool
from support.tenants import after_a_crash, later, open_prompt, service, worker


@pytest.mark.guarantee("tenant.send")
@everywhere
async def test_a_message_is_heard_while_a_foreground_child_works_on(system):
    pause = Pause("Report.")
    cast = Cast(worker("job"), pause.releasing(wait("worker-1")), "Over.", job=[pause])
    async with service(cast, system) as host:
        chat = host.conversation(id="ada")
        run = chat.send("go")
        await pause.reached.wait()
        assert chat.send("Any news?") is run
        assert (await run.result).text == "Over."
    interim, heard = cast.root.requests[1].messages[-2:]
    assert interim.content.startswith("STATUS: interim")
    assert (heard.role, heard.content) == ("user", "Any news?")
    assert cast.results()[-1].content.startswith("Report.")


@pytest.mark.guarantee("tenant.send")
@pytest.mark.parametrize("wants_it", [True, False])
@everywhere
async def test_a_model_with_no_bus_is_reminded_once_of_the_child_that_its_reply_would_stop(system, wants_it):
    pause = Pause("Report.")
    reminded = [pause.releasing(wait("worker-1")), "Over."] if wants_it else ["Dropped."]
    cast = Cast(task("job", "worker"), "Still on it.", *reminded, job=[pause])
    async with service(cast, system, dialect="task") as host:
        run = (chat := host.conversation(id="ada")).send("go")
        await pause.reached.wait()
        chat.send("Any news?")
        assert (await run.result).text == reminded[-1]
    assert "worker-1" in cast.root.requests[2].messages[-1].content
    assert len(cast.root.requests) == 2 + len(reminded)
    assert cast.results()[-1].content.startswith("Report.") == wants_it


@pytest.mark.guarantee("tenant.send")
@pytest.mark.parametrize("upset", ["nothing", "cancel", "suspend", "leave", "compact"])
@pytest.mark.parametrize("seed", range(8))
def test_messages_sent_at_any_moment_are_each_read_once_and_in_order(seed, upset):
    async def reply(request):
        await any_moment()
        is_first = [message.role for message in request.messages] == ["system", "user"]
        is_child = any(tool.name == "ask_parent" for tool in request.tools)
        return [worker("a"), worker("b", run_in_background=True)] if is_first and not is_child else "Fine."

    async def scenario(system):
        async with service(Scripted(reply), system, hooks=Hooks(child_ended=lambda *_: None)) as host:
            chat, sent = host.conversation(id="ada"), [f"message {number}" for number in range(5)]
            for text in sent:
                run = chat.send(text)
                await any_moment()
                if text == sent[seed % 4]:
                    if upset == "cancel":
                        run.cancel()
                    elif upset == "suspend":
                        chat.suspend()
                    elif upset == "leave":
                        leaving = asyncio.ensure_future(chat.__aexit__())
                        await any_moment()
                        chat = host.conversation(id="ada")
                        await leaving
                    elif upset == "compact":
                        await run.result
                        chat.compact()
            assert (await run.result).outcome == "completed"
            assert [each.content for each in chat.session.messages() if each.content in sent] == sent
            assert chat.messages[-1].role == "assistant"

    simulate(scenario, seed=seed)


@pytest.mark.guarantee("tenant.send")
@everywhere
async def test_a_message_right_after_a_cancel_gets_a_run_of_its_own(system):
    pause = Pause()
    async with service(Model(pause, "Over."), system) as host:
        chat = host.conversation(id="ada")
        first = chat.send("go")
        await pause.reached.wait()
        first.cancel()
        second = chat.send("Do this instead.")
        assert (await second.result).text == "Over."
        assert second.id != first.id


@pytest.mark.guarantee("tenant.send")
@pytest.mark.parametrize("crash", [False, True])
@everywhere
async def test_a_message_during_a_prompt_is_read_after_it_even_over_a_crash(system, crash):
    def pay() -> str:
        """Pay."""
        return "paid"

    store, model = MemoryStore(), Model(tool("pay"))
    options = {"tools": Tools(pay), "on_permission": later}
    async with service(model, system, store=store, **options) as host:
        chat = host.conversation(id="ada")
        chat.send("go")
        prompt = await open_prompt(chat)
        async with host.conversation(id="ada", keep_running=True) as visit:
            visit.send("In euros.")
        store = after_a_crash(store) if crash else store
    async with service(model, system, store=store, **options) as host:
        chat = host.conversation(id="ada")
        assert await chat.answer(prompt.id, "once")
        await chat.resume().result
    assert [each.content for each in model.requests[-1].messages[-2:]] == ["paid", "In euros."]


@pytest.mark.guarantee("tenant.send")
@pytest.mark.parametrize(
    "last",
    [RuntimeError("broken"), Reply("", (tool("any"),), spent=Spent(input_tokens=9))],
    ids=["failure", "cap"],
)
@everywhere
async def test_a_message_that_a_failing_run_did_not_read_is_read_by_the_next(system, last):
    async def ending(request):
        chat.send("Also this.")
        if isinstance(last, Exception):
            raise last
        return last

    model = Model(ending)
    async with service(model, system, budget=Budget(max_total_tokens=5)) as host:
        chat = host.conversation(id="ada")
        assert (await chat.send("go").result).outcome == "failed"
        assert (await chat.send("Well?").result).outcome == "completed"
    assert [each.content for each in model.seen("user")] == ["go", "Also this.", "Well?"]


@everywhere
async def test_one_agent_at_any_depth_is_listed_and_stopped_alone(system):
    deep, other = Pause(), Pause("Kept.")
    cast = Cast(
        [worker("middle"), worker("other")],
        middle=[worker("deep"), other.releasing("Alone.")],
        deep=[deep],
        other=[other],
    )
    async with service(cast, system) as host:
        chat, idle = host.conversation(id="ada"), host.conversation(id="bob")
        run = chat.send("go")
        await deep.reached.wait()
        await other.reached.wait()
        listed = [(each.conversation_id, each.agent_id) for each in await host.agents()]
        assert listed == [("ada", f"worker-{number}") for number in (1, 2, 3)]
        assert await idle.agents() == []
        assert not await idle.stop("worker-3")
        assert await chat.stop("worker-3")
        await run.drained
        assert not await chat.stop("worker-3")
        assert await host.agents() == []
    assert "was cancelled" in cast.results("middle")[0].content
    assert [result.content.split()[0] for result in cast.results()] == ["Alone.", "Kept."]


@everywhere
async def test_a_run_outlasts_a_hold_that_keeps_it_running_and_then_lets_go_of_the_store(system):
    store, pause = MemoryStore(), Pause("Over.")
    async with service(Model(pause), system, store=store) as host:
        async with host.conversation(id="ada", keep_running=True) as chat:
            run, events = chat.send("go"), chat.events()
        assert await service(Model(), system, store=after_a_crash(store)).unfinished() == ["ada"]
        async with host.conversation(id="ada"):
            await pause.reached.wait()
        pause.releasing()(None)
        assert (await run.result).text == "Over."
        assert [event async for event in events][-1].text == "Over."
        assert [each.held for each in store.conversations()] == [False]


@everywhere
async def test_leaving_the_host_suspends_a_run_that_was_kept_running(system):
    store, pause = MemoryStore(), Pause()
    async with service(Model(pause), system, store=store) as host:
        async with host.conversation(id="ada", keep_running=True) as chat:
            run = chat.send("go")
        await pause.reached.wait()
    assert (await run.result).reason == "suspended"
    assert [each.id for each in store.conversations(states=["suspended"])] == ["ada"]


@everywhere
async def test_resume_all_takes_a_conversation_that_a_reader_has_open(system):
    store, pause = MemoryStore(), Pause()
    async with service(Model(pause), system, store=store) as host:
        host.conversation(id="ada").send("go")
        await pause.reached.wait()
    async with service(Model("Over."), system, store=store) as host, host.conversation(id="ada"):
        [run] = await host.resume_all()
        assert (await run.result).text == "Over."
