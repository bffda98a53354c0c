import asyncio
import threading

import msgspec
import pytest

from retinue import AgentLoop, Child, Run, Session
from retinue.protocol import AnyEvent, Log, Reply, RunEnded, Spent, Token

from support.harness import (
    Model,
    call,
    events_of,
    everywhere,
    forever,
    held,
    idle_run,
    of_type,
    on_threads,
    one,
    start,
    subagents,
    task,
    unwrapped,
)

guarantee = pytest.mark.guarantee


def assert_whole(events, run_id):
    assert {event.run_id for event in events} == {run_id}
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert [event for event in events if event.terminal] == events[-1:]


def chatter(count):
    async def talk(run):
        for number in range(count):
            run.emit(Token(str(number)))

    return talk


@guarantee("event.stream")
@pytest.mark.parametrize("ending", ["completed", "failed", "cancelled", "cancelled at once"])
@everywhere
async def test_a_stream_is_gapless_and_ends_once(system, ending):
    last = {"completed": "done", "failed": OSError()}.get(ending, lambda _: run.cancel() or forever())
    run = start(subagents(system), [task("a"), task("b")], last)
    if ending == "cancelled at once":
        run.cancel()
    events = await events_of(run)
    assert_whole(events, run.id)
    assert (events[0].type, events[-1].outcome) == ("run-started", ending.split()[0])
    assert await events_of(run) == events


@guarantee("event.stream")
@everywhere
async def test_a_round_of_tools_as_events(system):
    run = start(None, Reply("Looking.", (call("look", id="c"),), Spent(input_tokens=1)), "Seen.")
    assert [event.type for event in await events_of(run)] == [
        *("run-started", "request-started", "token", "usage", "request-ended", "tool-started", "tool-ended"),
        *("request-started", "token", "request-ended", "run-ended"),
    ]


@guarantee("event.stream")
@everywhere
async def test_a_subscriber_that_raises_harms_nobody(system):
    heard, failed_on = [], []
    run = Run.start(chatter(5))
    subscriptions = run.subscribe(lambda event: failed_on.append(event) or 1 / 0), run.subscribe(heard.append)
    for subscription in subscriptions:
        await subscription.done
    assert_whole(heard, run.id)
    assert failed_on == heard and heard[-1].outcome == "completed"


@guarantee("event.stream")
@on_threads
async def test_a_stuck_subscriber_delays_nobody_and_is_told_what_it_missed(system):
    slow, quick, go_on = [], [], threading.Event()
    run = Run.start(chatter(500))
    stuck = run.subscribe(lambda event: go_on.wait(30) and slow.append(event), buffer=10)
    await run.subscribe(quick.append).done
    await run.drained
    assert_whole(quick, run.id)
    assert not slow
    go_on.set()
    await stuck.done
    missed = of_type(slow, "missed")
    assert len(slow) <= 13 and slow[-1].terminal
    assert len(slow) - len(missed) + sum(notice.count for notice in missed) == 502


@guarantee("event.stream")
@everywhere
async def test_a_reader_that_falls_behind_still_gets_the_terminal_event(system):
    run = Run.start(chatter(100))
    events = run.events(buffer=1)
    await run.result
    missed, last = [event async for event in events]
    assert (missed.type, missed.count, missed.seq, last.terminal) == ("missed", 101, 101, True)


@guarantee("event.stream")
@everywhere
async def test_a_late_reader_gets_a_bounded_backlog(system):
    run = Run.start(chatter(2000))
    await run.result
    missed, *rest = await events_of(run)
    assert (missed.count, len(rest)) == (2002 - 1024, 1024)


@guarantee("event.stream")
@everywhere
async def test_a_read_that_times_out_loses_nothing(system):
    run = idle_run(system)
    events = run.events()
    await anext(events)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(events), 0.001)
    run.cancel()
    assert [event.type async for event in events] == ["run-ended"]


@guarantee("event.stream")
@everywhere
async def test_a_refused_event_leaves_no_gap(system):
    run = idle_run(system)
    events = run.events()
    first = await anext(events)
    for junk in (RunEnded("completed"), {"type": "token"}):
        with pytest.raises((ValueError, TypeError)):
            run.emit(junk)
    run.cancel()
    assert [event.type for event in [first, *[e async for e in events]]] == ["run-started", "run-ended"]


@everywhere
async def test_a_cancelled_subscription_hears_no_more(system):
    heard, run = [], idle_run(system)
    subscription = run.subscribe(lambda event: heard.append(event) or subscription.cancel())
    await subscription.done
    run.cancel()
    await run.subscribe(lambda event: None).done
    assert [event.type for event in heard] == ["run-started"]
    with pytest.raises(TypeError, match="plain function"):
        run.subscribe(forever)


@guarantee("event.stream")
@guarantee("event.wrapped")
@pytest.mark.parametrize("made", ["by spawn", "early in an async spawn", "before spawn"])
@everywhere
async def test_every_child_event_is_wrapped_and_precedes_the_result(system, made):
    runs = [start(None, "found")] if made == "before spawn" else []

    def spawn(spec):
        if not runs:
            runs.append(start(None, "found"))
        return Child(runs[0])

    async def slow_spawn(spec):
        child = spawn(spec)
        await child.run.result
        return child

    run = start(subagents(system, slow_spawn if "async" in made else spawn), task(id="c1", label="Look"))
    events = await events_of(run)
    wrappers = of_type(events, "subagent")
    assert_whole(events, run.id)
    assert_whole([wrapper.inner for wrapper in wrappers], runs[0].id)
    names = {(each.agent_id, each.agent_type, each.label, each.call_id) for each in wrappers}
    assert names == {("worker-1", "worker", "Look", "c1")}
    assert wrappers[-1].seq < of_type(events, "tool-ended")[0].seq


@guarantee("event.wrapped")
@everywhere
async def test_wrappers_nest_and_survive_json(system):
    def spawn(spec):
        return Child(start(provider, task("leaf", id="c2")) if spec.prompt == "middle" else start(None, "hi"))

    provider = subagents(system, spawn)
    events = await events_of(start(provider, task("middle", id="c1")))
    [token] = [event for event in events if getattr(unwrapped(event), "text", "") == "hi"][:1]
    outer = msgspec.to_builtins(token)
    assert (outer["type"], outer["agent-id"], outer["call-id"]) == ("subagent", "worker-1", "c1")
    assert (outer["inner"]["agent-id"], outer["inner"]["call-id"]) == ("worker-2", "c2")
    assert outer["inner"]["inner"].keys() == {"type", "run-id", "seq", "text"}
    assert msgspec.json.decode(msgspec.json.encode(events), type=list[AnyEvent]) == events


@guarantee("event.bound")
@everywhere
async def test_a_straggler_leaves_no_trace_on_the_next_run(system):
    async def let_it_finish(request):
        straggler = children["a"].run
        for _ in range(1100):  # enough to push the terminal event out of a backlog
            straggler.emit(Log("info", "late"))
        straggler.add_spend(Spent(input_tokens=50))
        children.release("a")
        await straggler.drained
        return Reply("done", spent=Spent(input_tokens=1))

    provider, children = held(system)
    children["a"].stubborn = True
    loop = AgentLoop([Model(task("a"), let_it_finish)], provider=provider, drain_grace=0.01)
    first = loop.run("one")
    await children.started("a")
    first.cancel()
    before = await events_of(first)
    second = loop.run("two")
    events = await events_of(second)
    assert not of_type(events, "subagent") and not of_type(events, "agent")
    assert (first.spent, (await second.result).spent) == (None, Spent(input_tokens=1))
    assert await events_of(first) == before


@guarantee("event.bound")
@everywhere
async def test_events_records_and_spend_go_to_the_run_that_spawned(system):
    provider = subagents(system, lambda spec: Child(start(None, Reply("ok", spent=Spent(cost=1.0)))))
    named = idle_run(system, session=Session())
    caller = Run.start(lambda: delegate(), session=Session())

    async def delegate():
        return (await one(provider, task(), run=named)).content

    assert not of_type(await events_of(caller), "subagent")
    named.cancel()
    assert of_type(await events_of(named), "subagent")
    assert (caller.spent, named.spent) == (None, Spent(cost=1.0))
    settled = [any(r.type == "subagent-settled" for r in run.session.records()) for run in (caller, named)]
    assert settled == [False, True]
