import asyncio
import functools

import pytest

from retinue import Budget, Child, Run, Session, Tools, current_run
from retinue.protocol import Log, RunResult, Spent

from support.harness import (
    call,
    events_of,
    everywhere,
    forever,
    idle_run,
    one,
    start,
    subagents,
    task,
    virtual_time,
)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("found", ("completed", "found", None)),
        (None, ("completed", "", None)),
        (RunResult("failed", "half", "tired"), ("failed", "half", "tired")),
        (42, ("failed", "", "error")),
        (OSError("disk"), ("failed", "", "error")),
        (SystemExit(1), ("failed", "", "error")),
        (asyncio.CancelledError(), ("cancelled", "", None)),
    ],
    ids=repr,
)
@everywhere
async def test_however_the_function_ends_the_result_is_data(system, ending, expected):
    async def work():
        if isinstance(ending, BaseException):
            raise ending
        return ending

    run = Run.start(work)
    result = await run.result
    await run.drained
    assert (result.outcome, result.text, result.reason) == expected


@everywhere
async def test_the_function_gets_the_run_if_it_has_a_place_for_it(system):
    async def work(prefix, run=None):
        return f"{prefix} {run and run.id}"

    with_place, without = Run.start(lambda run: work("a", run)), Run.start(functools.partial(work, "b"))
    assert (await with_place.result).text == f"a {with_place.id}"
    assert (await without.result).text == "b None"


@everywhere
async def test_reports_are_taken_until_the_run_is_over(system):
    run = idle_run(system)
    assert run.emit(Log("info", "early")) and run.add_spend(Spent(cost=1.0))
    assert not run.steer("it has no model to steer")
    run.cancel()
    events = await events_of(run)
    assert not run.emit(Log("info", "late")) and not run.add_spend(Spent(cost=1.0))
    assert [event.type for event in events] == ["run-started", "log", "usage", "run-ended"]
    assert run.spent == Spent(cost=1.0)


@everywhere
async def test_a_run_cancelled_at_once_never_calls_its_function(system):
    called = []
    run = Run.start(lambda: called.append(1) or forever())
    run.cancel()
    assert (await run.result).outcome == "cancelled" and not called


@virtual_time
async def test_working_time_binds_any_run(system):
    result = await idle_run(system, budget=Budget(max_seconds=5)).result
    assert (result.outcome, result.reason, round(result.seconds)) == ("failed", "timeout", 5)


@everywhere
async def test_a_coroutine_can_be_both_parent_and_child(system):
    async def child(run):
        run.add_spend(Spent(cost=1.0))
        return f"{run.agent_id} {run.agent_type} {run.parent.id}"

    async def parent():
        return (await one(subagents(system, lambda spec: Child(Run.start(child))), task())).content

    run = Run.start(parent, session=Session())
    result = await run.result
    assert (result.text, result.spent) == (f"worker-1 worker {run.id}", Spent(cost=1.0))
    assert (run.parent, run.agent_id) == (None, None)
    assert [record.type for record in run.session.records()] == [
        *("session", "run-started", "subagent-spawned", "subagent-settled", "run-ended")
    ]


@everywhere
async def test_current_run_follows_the_work(system):
    def on_a_thread() -> None:
        """Note the run."""
        seen.append(current_run())

    async def on_the_loop() -> None:
        """Note the run."""
        on_a_thread()

    def spawn(spec):
        runs.append(start(tools, [call("on_a_thread"), call("on_the_loop")]))
        return Child(runs[0])

    seen, runs, tools = [], [], Tools(on_a_thread, on_the_loop)
    root = start(subagents(system, spawn, inner=tools), [call("on_a_thread"), task(), call("on_the_loop")])
    await root.result
    assert seen == [root, runs[0], runs[0], root]
    assert current_run() is None


@everywhere
async def test_the_link_to_the_parent_serves_one_run_only(system):
    async def child():
        runs.append(Run.start(lambda: asyncio.sleep(0)))

    def spawn(spec):
        runs.extend([Run.start(child), Run.start(lambda: asyncio.sleep(0))])
        return Child(runs[0])

    runs, root = [], idle_run(system)
    await one(subagents(system, spawn), task(), run=root)
    assert [run.parent for run in runs] == [root, None, None]
