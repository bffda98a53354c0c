"""Each test runs twice: with a local `spawn`, and with a `RayPool`'s."""

import asyncio
import inspect
import json

import pytest

from retinue import AgentLoop, Budget, CompletionBus, Session, Subagents
from retinue.protocol import Spent, Subagent, Usage
from retinue.testing import Scripted

from support import ray_children as child
from support.ray_children import PRICE, Parent, call, lines, note, noted, task

guarantee = pytest.mark.guarantee


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def go(tmp_path):
    yield tmp_path / "go"
    note(tmp_path / "go")


@guarantee("task.spawn")
async def test_the_child_is_built_from_the_spec(system, spawn, tmp_path):
    with Session(tmp_path / "parent.jsonl") as session:
        async with Parent(system, spawn, session=session) as parent:
            [result] = await parent.calls(task(child.describes_itself))
        [spawned] = [record for record in session.records() if record.type == "subagent-spawned"]
    assert json.loads(result.content) == [
        "worker-1",
        "worker-1",
        "worker",
        "describes_itself",
        {"colour": "blue"},
    ]
    assert spawned.payload["child-path"] == "worker-1.jsonl"


@guarantee("task.answer")
async def test_one_failure_leaves_the_siblings_alone(system, spawn):
    long = "é" * 300_000  # past what Ray sends inline
    async with Parent(system, spawn) as parent:
        first, broken, last = await parent.calls(
            task(child.says, text="one"), task(child.fails), task(child.says, text=long)
        )
    assert (first.content, first.is_error, last.content) == ("one", False, long)
    assert broken.is_error and "the model broke" in broken.content


@guarantee("task.bad-spawn")
@pytest.mark.parametrize(
    ("build", "fault"),
    [(child.raises_in_build, "no such checkout"), (child.returns_no_child, "returned str")],
)
async def test_a_bad_build_is_named_and_frees_the_slot(system, spawn, build, fault):
    async with Parent(system, spawn, max_live=1) as parent:
        [result] = await parent.calls(task(build))
        assert result.is_error and "could not be started" in result.content and fault in result.content
        [after] = await parent.calls(task(child.says, text="next"))
        assert after.content == "next"


async def test_a_child_can_run_a_command(system, spawn, log):
    async with Parent(system, spawn) as parent:
        [result] = await parent.calls(task(child.runs_a_command, log=log, command="echo oops; exit 37"))
    assert "oops" in result.content and "37" in result.content


async def test_a_typed_answer_is_asked_for_and_corrected(system, spawn):
    async with Parent(system, spawn) as parent:
        [result] = await parent.calls(task(child.scores, "judge"))
    assert (result.content, result.is_error) == ('{"score": 4}', False)


@guarantee("event.wrapped")
async def test_every_event_arrives_in_order(system, spawn):
    start = task(child.streams, count=5000)
    async with Parent(system, spawn) as parent:
        await parent.calls(start)
        await parent.sees_state("done")
    events = parent.child_events()
    assert [event.type for event in events] == [
        *("run-started", "request-started"),
        *["token"] * 5000,
        *("usage", "request-ended", "run-ended"),
    ]
    assert [event.text for event in events[2:-3]] == [f"{number} " for number in range(5000)]
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert len({event.run_id for event in events}) == 1
    wrappers = {(each.agent_id, each.call_id) for each in parent.events if isinstance(each, Subagent)}
    assert wrappers == {("worker-1", start.id)}


async def test_a_token_arrives_though_nothing_follows_it(system, spawn, go):
    async with Parent(system, spawn) as parent:
        results = parent.calls(task(child.streams_then_waits, after=go))
        event = await parent.sees(lambda event: event.type == "subagent" and event.inner.type == "token")
        assert event.inner.text == "so far \udcff" and not results.done()


@guarantee("spend.subtree")
async def test_grandchildren_are_counted_once(system, spawn):
    below = [task(child.says, text=text).arguments for text in "ab"]
    async with Parent(system, spawn) as parent:
        [result] = await parent.calls(task(child.delegates, calls=below))
        assert (result.content, parent.run.spent) == ("a+b", PRICE + PRICE + PRICE + PRICE)
        await parent.sees_state("done")
    events = parent.child_events()
    nested = [event.inner for event in events if isinstance(event, Subagent)]
    assert [event.spent for event in events if isinstance(event, Usage)] == [PRICE, PRICE]
    assert [event.spent for event in nested if isinstance(event, Usage)] == [PRICE, PRICE]
    assert events[-1].spent == parent.run.spent


@guarantee("spend.unknown")
async def test_a_child_that_counts_nothing_adds_nothing(system, spawn):
    async with Parent(system, spawn) as parent:
        [result] = await parent.calls(task(child.describes_itself))
        assert not result.is_error and parent.run.spent is None


@guarantee("spend.live")
async def test_no_request_starts_anywhere_once_the_cap_is_reached(system, spawn, log):
    """With one request at a time, none is in flight when the cap is reached, so the count is exact."""
    below = [task(child.spends, log=log).arguments]
    calls = [task(child.spends, log=log, rounds=50 + n) for n in range(3)]
    async with Parent(system, spawn, budget=Budget(max_total_tokens=120), max_requests=1) as parent:
        results = await parent.calls(*calls, task(child.delegates, calls=below, log=log))
        assert parent.run.spent.total_tokens == 120
    assert all(result.is_error and "budget-exhausted" in result.content for result in results)
    assert lines(log).count("start") == 12


@guarantee("spend.live")
async def test_a_running_child_learns_of_a_cap_that_its_parent_reached(system, spawn, log, go):
    started = log.with_name("started")
    async with Parent(system, spawn, budget=Budget(max_cost=5)) as parent:
        results = parent.calls(
            task(child.watches_the_cap, started=started), task(child.waits_in_tool, log=log, after=go)
        )
        await noted(started)
        await noted(log)
        parent.run.add_spend(Spent(cost=5))
        await parent.sees_state("done")
        note(go)
        watcher, waiter = await results
    assert watcher.content.startswith("max-cost")
    assert "budget-exhausted" in waiter.content


@guarantee("tenant.cap")
async def test_max_agents_covers_the_tree(system, spawn):
    below = [task(child.says, text=text).arguments for text in "abc"]
    async with Parent(system, spawn, budget=Budget(max_agents=3)) as parent:
        [result] = await parent.calls(task(child.delegates, calls=below))
        [late] = await parent.calls(task(child.says, text="never"))
    assert late.is_error and result.content == f"a+b+{late.content}"


@pytest.mark.parametrize("own_limit", [None, 5])
async def test_max_requests_covers_the_tree(system, spawn, log, own_limit):
    calls = [task(child.spends, log=log, rounds=n, max_requests=own_limit) for n in (3, 4, 5, 6)]
    async with Parent(system, spawn, max_requests=1) as parent:
        await parent.calls(*calls)
    assert lines(log) == ["start", "end"] * 18


@guarantee("cancel.cascade")
async def test_a_child_cancelled_in_the_queue_starts_no_request_and_keeps_no_place(system, spawn, log, go):
    async with Parent(system, spawn, max_requests=1) as parent:
        holder = parent.calls(task(child.says, text="holder", started=log, after=go))
        await noted(log)
        await parent.sees_state("working")
        queued = parent.calls(task(child.says, text="queued", started=log))
        await parent.sees_state("working")
        await parent.subagents.cancel_children()
        assert all(result.is_error for result in [*await holder, *await queued])
        [result] = await parent.calls(task(child.says, text="next"))
    assert (result.content, len(lines(log))) == ("next", 1)


@guarantee("cancel.cascade")
async def test_a_cancel_reaches_grandchildren(system, spawn, log):
    async with Parent(system, spawn) as parent:
        results = parent.calls(task(child.delegates, calls=[task(child.waits_in_tool, log=log).arguments]))
        await noted(log)
        parent.run.cancel()
        await parent.run.drained
        assert lines(log)[1:] == ["cancelled"]
        [result] = await results
    assert result.is_error and "cancelled" in result.content


@guarantee("cancel.window")
async def test_a_cancel_interrupts_an_async_build(system, spawn, log):
    async with Parent(system, spawn) as parent:
        results = parent.calls(task(child.builds_slowly, log=log))
        await noted(log)
        await parent.subagents.cancel_children()
        [result] = await results
    assert "cancelled before it started" in result.content
    assert lines(log) == ["building", "cancelled"]


@guarantee("cancel.unstoppable")
async def test_a_child_that_will_not_stop_is_wedged_and_still_cancellable(system, spawn, log, go):
    async with Parent(system, spawn, cancel_grace=0.1) as parent:
        results = parent.calls(task(child.ignores_stops, log=log, after=go))
        await noted(log)
        await parent.subagents.cancel_children()
        [result] = await results
        assert result.is_error and "outcome is unknown" in result.content
        await parent.sees_state("wedged")
        assert (await parent.subagents.owned_count(), await parent.subagents.live_count()) == (1, 0)
        await noted(log, 2)
        await parent.subagents.cancel_children()
        assert await noted(log, 3) == ["started", "ignored", "ignored"]
        note(go)
        await parent.sees_state("done")
        assert await parent.subagents.owned_count() == 0


@guarantee("life.slot")
async def test_the_slot_is_held_until_the_child_has_drained(system, spawn, log, go):
    async with Parent(system, spawn, max_live=1) as parent:
        [result] = await parent.calls(task(child.leaves_work_behind, log=log, after=go))
        [agent] = await parent.subagents.live_agents()
        [refused] = await parent.calls(task(child.says, text="too soon"))
        assert (result.content, agent.draining, refused.is_error) == ("answered", True, True)
        note(go)
        await parent.sees_state("done")
        assert lines(log) == ["written"] and await parent.subagents.live_count() == 0


@guarantee("life.wedged")
async def test_a_child_that_does_not_drain_is_wedged(system, spawn, log, go):
    async with Parent(system, spawn, drain_grace=0.05) as parent:
        await parent.calls(task(child.leaves_work_behind, log=log, after=go))
        await parent.sees_state("wedged")
    [agent] = await parent.subagents.live_agents()
    assert agent.wedged and parent.run.drained.done() and not lines(log)


@guarantee("question.answer")
@pytest.mark.parametrize(
    ("answer", "heard"), [({"answer": "main"}, "main"), ({"decline": True, "reason": "no idea"}, "no idea")]
)
async def test_a_question_reaches_the_parent_and_its_answer_the_child(system, spawn, answer, heard):
    async with Parent(system, spawn) as parent:
        [interim] = await parent.calls(task(child.asks))
        assert interim.content.startswith("STATUS: interim") and "Which branch?" in interim.content
        _, result = await parent.calls(
            call("task_answer", agent_id="worker-1", **answer), call("task_wait", agent_id="worker-1")
        )
    assert heard in result.content and not result.is_error


@guarantee("question.refusal")
async def test_bad_questions_and_bad_answers_are_refused(system, spawn, log):
    async with Parent(system, spawn) as parent:
        await parent.calls(task(child.asks_with_schema, log=log))
        [misfit] = await parent.calls(call("task_answer", agent_id="worker-1", fields={"n": "two"}))
        _, result = await parent.calls(
            call("task_answer", agent_id="worker-1", fields={"n": 2}), call("task_wait", agent_id="worker-1")
        )
    assert misfit.is_error and result.content == '{"n": 2}'
    assert lines(log) == ["cancel", "cancel", "accept"]


@guarantee("question.swept")
async def test_an_open_question_is_cancelled_with_the_parent(system, spawn, log):
    async with Parent(system, spawn) as parent:
        await parent.calls(task(child.asks_with_schema, log=log))
    assert await noted(log, 3) == ["cancel"] * 3


@guarantee("question.swept")
async def test_a_question_ends_with_its_call(system, spawn):
    async with Parent(system, spawn) as parent:
        [result] = await parent.calls(task(child.asks_twice))
        while "Second?" not in result.content:
            assert result.content.startswith("STATUS: interim")
            [result] = await parent.calls(call("task_wait", agent_id="worker-1"))
        _, result = await parent.calls(
            call("task_answer", agent_id="worker-1", answer="main"), call("task_wait", agent_id="worker-1")
        )
    assert result.content == "main"


@guarantee("loop.steer")
async def test_steering_reaches_the_child(system, spawn):
    spawned = []

    async def remembering(spec):
        made = spawn(spec)
        spawned.append(await made if inspect.isawaitable(made) else made)
        return spawned[0]

    async with Parent(system, remembering) as parent:
        results = parent.calls(task(child.repeats_steering))
        await parent.sees(lambda event: event.type == "subagent" and event.inner.type == "request-started")
        assert spawned[0].run.steer("Use the other branch.")
        [result] = await results
    assert result.content == "Use the other branch."
    assert not spawned[0].run.steer("Too late.")


@guarantee("background.turn")
async def test_a_background_answer_arrives_as_a_turn(system, spawn, go):
    async def script(request):
        last = request.messages[-1]
        if len(request.messages) == 1:
            return [task(child.says, text="forty-two", after=go)]
        note(go)
        return f"{last.role}: {last.content}"

    subagents = Subagents(system, types=child.TYPES, spawn=spawn, background=True)
    result = (
        await AgentLoop([Scripted(script)], provider=subagents, bus=CompletionBus(system)).run("Go.").result
    )
    assert result.text.startswith("user:") and "forty-two" in result.text


@guarantee("provider.abandoned")
async def test_abandoning_the_call_stops_the_child(system, spawn, log):
    async with Parent(system, spawn) as parent:
        results = parent.calls(task(child.waits_in_tool, log=log))
        await noted(log)
        results.cancel()
        with pytest.raises(asyncio.CancelledError):
            await results
        assert (await noted(log, 2))[1] == "cancelled"
