"""Effects, messages, tokens and answers each count once, whatever restarts come between."""

import asyncio
import contextlib
import json

import pytest

from retinue import AgentType, Budget, Hooks, Host, Tools, current_run
from retinue.transcript import transcript

from support.harness import call, forever, virtual_time, wait
from support.projects import Cast, Pause, agent, background, send
from support.restarts import Lives, delegate, every_dialect, every_way, paid, standstill


@pytest.mark.guarantee("durable.effects")
@every_way
@pytest.mark.parametrize("safe", [False, True])
@virtual_time
async def test_a_call_that_had_started_is_repeated_only_if_that_is_safe(system, how, safe):
    keys, stored = [], []

    async def charge(amount: int) -> str:
        """Charges."""
        keys.append((amount, current_run().call_key))
        stored.append(json.loads(next(lives.store.read_back("c", "worker-1")))["type"])
        return await forever() if len(keys) == 1 else "charged"

    cast = Cast(agent("job", "worker"), job=[[call("charge", amount=1), call("charge", amount=2)]])
    tools = Tools(charge, safe_to_repeat=["charge"] * safe)
    async with Lives(system, cast, how, tools=tools, allow=["charge"]) as lives:
        lives.chat.run("go")
        await lives.resumed()
    first, second = (result.content for result in cast.results("job"))
    assert ("charged" if safe else "outcome is unknown") in first
    assert (second, [amount for amount, _ in keys]) == ("charged", [1, 1, 2] if safe else [1, 2])
    assert len(set(keys)) == len({key for _, key in keys}) == 2
    assert safe or stored == ["tool-started"] * 2


@pytest.mark.guarantee("durable.effects")
@pytest.mark.parametrize("caller", ["go", "job"], ids=["root", "child"])
@pytest.mark.parametrize("name", ["charge", "grep"], ids=["its own name", "the name of one of ours"])
@virtual_time
async def test_a_crash_as_a_safe_call_begins_gives_it_no_second_key(system, caller, name):
    keys, crashed = [], []

    async def charge() -> str:
        """Charges."""
        keys.append(current_run().call_key)
        crashed.append(lives.store.after_a_crash())
        return "charged"

    def charge_once(request):
        return "Done." if request.messages[-1].role == "tool" else call(name)

    charge.__name__ = name
    cast = Cast(agent("job", "worker"))
    cast[caller].turns = [charge_once] * 4
    async with Lives(system, cast, tools=Tools(charge, safe_to_repeat=[name]), allow=[name]) as lives:
        await lives.chat.run("go").result
    async with Host(cast, store=crashed[0], **lives.options) as host, host.conversation(id="c") as chat:
        assert (await chat.resume().result).outcome == "completed"
    assert (len(keys), len(set(keys))) == (2, 1)


@pytest.mark.guarantee("durable.effects")
@virtual_time
async def test_no_call_follows_one_that_passed_its_deadline(system):
    async def write() -> str:
        """Writes."""
        return await forever()

    async def commit() -> str:
        """Commits."""
        return "committed"

    cast = Cast([call("write"), call("commit")])
    async with Lives(system, cast, tools=Tools(write, commit), allow=["*"], tool_timeout=5) as lives:
        await lives.chat.run("go").result
    assert ["never ran" in result.content for result in cast.results()] == [False, True]


@pytest.mark.guarantee("durable.inbox")
@every_way
@virtual_time
async def test_messages_that_were_accepted_are_read_once(system, how):
    working = Pause()
    cast = Cast(background("job", "worker"), working.after(send("worker-1", "FOR THE CHILD")), forever)
    cast["job"].turns = [working]
    async with Lives(system, cast, how) as lives:
        run = lives.chat.run("go")
        await standstill()
        assert run.steer("STEERED")
        assert lives.chat.send("SENT").id == run.id
        await lives.resumed()
        assert [lives.heard().count(text) for text in ("STEERED", "SENT")] == [1, 1]
    assert sum("FOR THE CHILD" in message.content for message in cast["job"].seen("user")) == 1


@pytest.mark.guarantee("durable.inbox")
@pytest.mark.parametrize("leaves_at_once", [False, True])
@pytest.mark.parametrize("unfinished", [False, True])
@virtual_time
async def test_a_message_to_a_conversation_that_is_not_yet_read(system, unfinished, leaves_at_once):
    cast = Cast(agent("job", "worker"), job=[forever] * unfinished)
    async with Lives(system, cast) as lives:
        lives.chat.run("go")
        await standstill()
        store = lives.store.after_a_crash()
    async with Host(cast, store=store, **lives.options) as host:
        runs = [(chat := host.conversation(id="c")).send("ONE"), chat.send("TWO")]
        if not leaves_at_once:
            assert [(await run.result).outcome for run in runs] == ["completed"] * 2
    async with Host(cast, store=store, **lives.options) as host:
        runs = await host.resume_all()
        assert [(await run.result).outcome for run in runs] == ["completed"] * leaves_at_once
    assert [each.content for each in cast.root.seen("user") if not each.origin] == ["go", "ONE", "TWO"]


@pytest.mark.guarantee("durable.inbox")
@virtual_time
async def test_a_message_sent_just_after_a_cancel_is_answered(system):
    async with Lives(system, Cast(forever, lambda request: request.messages[-1].content)) as lives:
        run = lives.chat.run("go")
        await standstill()
        run.cancel()
        assert (await lives.chat.send("Instead, this.").result).text == "Instead, this."


@pytest.mark.guarantee("durable.spend")
@every_way
@pytest.mark.parametrize("ending", ["cancel", "restart"])
@virtual_time
async def test_each_token_is_reported_by_one_run(system, how, ending):
    cast = Cast(*[paid(agent(f"job{n}", "worker"), 60) for n in range(3)], paid("done"))
    spent = []
    async with Lives(system, cast, how) as lives:
        for n in range(3):
            cast[f"job{n}"].turns = [paid(call("nothing"), 40), forever]
            run = lives.chat.run("go")
            await standstill()
            if ending == "cancel":
                run.cancel()
            await lives.restart()
            if (how, ending) != ("crash", "restart"):
                spent.append((await run.result).spent.total_tokens)
        spent.append((await lives.chat.run("go").result).spent.total_tokens)
    assert spent == ([400] if (how, ending) == ("crash", "restart") else [100] * 4)


@pytest.mark.guarantee("durable.spend")
@virtual_time
async def test_a_run_that_is_cancelled_before_it_has_resumed_reports_what_it_had_spent(system):
    cast = Cast(paid(agent("job", "worker")), paid("done"), job=[paid(call("nothing")), forever])
    async with Lives(system, cast) as lives:
        lives.chat.run("go")
        (run := (await lives.restart()).resume()).cancel()
        results = [await run.result, await lives.chat.run("go").result]
    assert sum(result.spent.total_tokens for result in results if result.spent) == 300


@pytest.mark.guarantee("durable.spend")
@every_way
@virtual_time
async def test_a_resumed_run_keeps_its_budget_and_a_new_prompt_gets_a_new_one(system, how):
    steps = [paid(call("nothing", n=n)) for n in range(9)]
    cast = Cast(paid(agent("job", "worker")), paid("done"), job=[*steps[:2], forever, *steps[2:]])
    async with Lives(system, cast, how, budget=Budget(max_total_tokens=500)) as lives:
        lives.chat.run("go")
        result = await lives.resumed()
        assert (result.reason, result.spent.total_tokens) == (
            "budget-exhausted",
            500 if how == "crash" else 200,
        )
        result = await (await lives.restart()).run("Something else.").result
        assert (result.outcome, result.spent.total_tokens) == ("completed", 100)


@pytest.mark.guarantee("durable.same")
@pytest.mark.parametrize("dialect", ["agent", "task"])
@pytest.mark.parametrize("goes_on_by", ["resume", "run"])
@virtual_time
async def test_an_invalid_answer_that_a_crash_left_uncorrected_is_no_success(system, dialect, goes_on_by):
    typed = [AgentType("worker", "Counts.", output=dict[str, int])]
    cast = Cast(delegate(dialect, "job"), job=["not JSON", forever, '{"n": 1}'])
    async with Lives(system, cast, "crash", dialect, agents=typed) as lives:
        lives.chat.run("go")
        await standstill()
        lives.store = lives.store.after_a_crash(last_line=b'"content":"not JSON"')
        await getattr(await lives.restart(), goes_on_by)().result
    (result,) = cast.results()
    assert result.is_error == (goes_on_by == "run")
    assert ("invalid-answer" if result.is_error else '"n"') in result.content


@pytest.mark.guarantee("durable.same")
@pytest.mark.parametrize("goes_on_by", ["resume", "run"])
@virtual_time
async def test_an_answer_that_a_crash_kept_from_the_hooks_is_hooked(system, goes_on_by):
    ends = []

    async def redact(child, result):
        ends.append(result.text)
        return await asyncio.sleep(5, "[removed]")

    cast = Cast(agent("job", "worker"), job=["a secret"])
    async with Lives(system, cast, hooks=Hooks(child_ended=redact)) as lives:
        lives.chat.run("go")
        await getattr(await lives.restart(), goes_on_by)().result
        assert b"a secret" not in b"".join(lives.store.read("c", ""))
    assert cast.results()[0].content.startswith("[removed]")
    assert (ends, len(cast["job"].requests)) == (["a secret"] * 2, 1)


@pytest.mark.guarantee("durable.same")
@every_dialect
@pytest.mark.parametrize("retired", [False, True])
@virtual_time
async def test_task_wait_knows_a_child_that_finished_before_a_restart(system, dialect, retired, monkeypatch):
    if retired:
        monkeypatch.setattr(transcript, "CHECKPOINT_EVERY", 1)
        monkeypatch.setattr("retinue.transcript.retired.FINISHED_KEPT", 1)
    cast = Cast([delegate(dialect, f"job{n}") for n in range(3)], job0=["THE ANSWER"])
    async with Lives(system, cast, "leave", dialect) as lives:
        for _ in range(40 if retired else 1):
            await lives.chat.run("go").result
        assert any(batch.blobs for batch in lives.store.batches) == retired
        cast.root.turns = [wait("worker-1")]
        await (await lives.restart()).run("Again.").result
    assert cast.results()[-1].content.startswith("THE ANSWER")


@pytest.mark.guarantee("durable.spend")
@virtual_time
async def test_a_reply_that_comes_after_a_cancel_is_reported_by_the_next_run(system):
    async def deaf(request):
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        return await asyncio.sleep(1, paid("late", 7))

    async with Lives(system, Cast(paid(agent("job", "worker")), paid("done"), job=[deaf])) as lives:
        run = lives.chat.run("go")
        await standstill()
        run.cancel()
        results = [await run.result, await lives.chat.run("go").result]
    assert [result.spent.total_tokens for result in results] == [100, 107]
