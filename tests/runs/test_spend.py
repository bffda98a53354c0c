import asyncio

import pytest

from retinue import AgentLoop, Budget, Child, Run, Tools
from retinue.backends import BackendError
from retinue.protocol import Reply, RunResult, Spent

from support.harness import (
    Model,
    begin,
    call,
    events_of,
    everywhere,
    held,
    idle_run,
    of_type,
    one,
    start,
    subagents,
    task,
    unwrapped,
    virtual_time,
)

guarantee = pytest.mark.guarantee


def costing(tokens, *calls, cost=None):
    return Reply("so far" if calls else "finished", calls, Spent(input_tokens=tokens, cost=cost))


@guarantee("spend.subtree")
@everywhere
async def test_the_root_counts_its_whole_tree_once(system):
    def spawn(spec):
        first = [costing(10, task("leaf"), task("leaf"), cost=0.5)] if spec.prompt == "middle" else []
        return Child(start(provider, *first, costing(100, cost=0.25)))

    provider = subagents(system, spawn)
    run = start(provider, costing(1, task("middle")), costing(1))
    events = await events_of(run)
    assert (await run.result).spent == events[-1].spent == Spent(input_tokens=312, cost=1.25)
    assert sum(usage.spent.input_tokens for usage in of_type(map(unwrapped, events), "usage")) == 312


@guarantee("spend.subtree")
@pytest.mark.parametrize(
    ("budget", "cap"), [(Budget(max_total_tokens=100), "max-total-tokens"), (Budget(max_cost=2), "max-cost")]
)
@everywhere
async def test_a_child_over_the_cap_keeps_its_answer_and_ends_the_parent(system, budget, cap):
    provider = subagents(system, lambda spec: Child(start(None, costing(99, cost=2.0))))
    model = Model(costing(1, task(), call("look"), cost=0))
    loop = AgentLoop([model], provider=provider, budget=budget)
    result = await loop.run("go").result
    assert (result.outcome, result.reason, result.text) == ("failed", "budget-exhausted", "so far")
    assert cap in result.detail and len(model.requests) == 1
    assert loop.messages[-2].content == "finished" and "never ran" in loop.messages[-1].content


@guarantee("spend.subtree")
@virtual_time
async def test_childrens_time_is_not_added_up(system):
    provider = subagents(system, lambda spec: Child(start(None, lambda _: asyncio.sleep(40, "ok"))))
    result = await start(provider, [*map(task, "abc")], budget=Budget(max_seconds=60)).result
    assert result.outcome == "completed" and result.seconds == pytest.approx(40, abs=0.5)


@guarantee("spend.subtree")
@everywhere
async def test_a_childs_own_cap_ends_only_that_child(system):
    def spawn(spec):
        return Child(start(None, costing(10, call("look")), budget=Budget(max_total_tokens=10)))

    result = await start(
        subagents(system, spawn), task(), lambda request: request.messages[-1].content
    ).result
    assert result.outcome == "completed" and "budget-exhausted" in result.text


@everywhere
async def test_each_run_of_a_loop_has_the_whole_budget(system):
    loop = AgentLoop([Model(*[costing(4, call("look")), costing(8)] * 2)], budget=Budget(max_total_tokens=5))
    for prompt in ("one", "two"):
        result = await loop.run(prompt).result
        assert (result.outcome, result.spent.total_tokens) == ("completed", 12)


@pytest.mark.parametrize("cap", ["max_total_tokens", "max_cost", "max_seconds"])
@pytest.mark.parametrize("value", [-1, float("nan")])
def test_a_cap_must_not_be_negative(cap, value):
    with pytest.raises(ValueError, match=cap):
        Budget(**{cap: value})


@guarantee("spend.unknown")
@pytest.mark.parametrize("spent", [None, Spent(output_tokens=0), Spent(cost=0.5)], ids=repr)
@everywhere
async def test_what_nobody_reported_is_not_zero(system, spent):
    provider = subagents(system, lambda spec: Child(start(None, Reply("ok", spent=spent))))
    result = await start(provider, task(), budget=Budget(max_total_tokens=1, max_cost=1)).result
    assert (result.outcome, result.spent) == ("completed", spent)


@guarantee("spend.live")
@virtual_time
async def test_requests_side_by_side_do_not_overshoot_the_cap(system):
    spent_at_start = []

    def spawn(spec):
        async def turn(request):
            spent_at_start.append(root.spent.total_tokens)
            await asyncio.sleep(float(spec.prompt))
            return costing(10, call("look", n=len(spent_at_start)))

        turns = [[task("1.1"), task("1.3")]] if spec.prompt == "middle" else [turn] * 99
        return Child(start(provider, *turns))

    provider = subagents(system, spawn)
    root = start(provider, costing(0, task("middle"), task("1.7")), budget=Budget(max_total_tokens=100))
    result = await root.result
    assert result.reason == "budget-exhausted"
    assert max(spent_at_start) < 100
    assert result.spent.total_tokens == 10 * len(spent_at_start) == 100


@guarantee("spend.live")
@virtual_time
async def test_a_request_that_was_queued_does_not_start_past_the_cap(system):
    model = Model(*[lambda _: asyncio.sleep(1, costing(100))] * 3)
    provider = subagents(system, lambda spec: Child(AgentLoop([model]).run("go")))
    await start(provider, [*map(task, "abc")], budget=Budget(max_total_tokens=100), max_requests=1).result
    assert len(model.requests) == 1


@guarantee("spend.live")
@virtual_time
async def test_a_failed_attempt_is_charged_and_can_reach_the_cap(system):
    model = Model(BackendError("cut", kind="transient", spent=Spent(input_tokens=10)))
    result = await AgentLoop([model], budget=Budget(max_total_tokens=10)).run("go").result
    assert (result.reason, result.spent.total_tokens, len(model.requests)) == ("budget-exhausted", 10, 1)


@guarantee("spend.live")
@pytest.mark.parametrize(("total", "usages"), [(None, [30]), (20, [30]), (30, [30]), (50, [30, 20])])
@everywhere
async def test_settling_adds_only_what_a_foreign_child_had_not_reported(system, total, usages):
    provider, children = held(system)
    run = idle_run(system, budget=Budget(max_total_tokens=30))
    batch = begin(provider, task("a"), run=run)
    await children.started("a")
    assert children["a"].run.exhausted is None
    children["a"].run.add_spend(Spent(input_tokens=30))
    assert run.spent.total_tokens == 30 and "max-total-tokens" in children["a"].run.exhausted
    children["a"].release(RunResult("completed", "ok", spent=total and Spent(input_tokens=total)))
    await batch
    run.cancel()
    events = map(unwrapped, await events_of(run))
    assert run.spent.total_tokens == sum(usages)
    assert [usage.spent.input_tokens for usage in of_type(events, "usage")] == usages


@guarantee("spend.live")
@everywhere
async def test_a_run_that_was_over_before_spawn_returned_it_is_billed_once(system):
    early, run = start(None, costing(5)), idle_run(system)
    await early.result
    await one(subagents(system, lambda spec: Child(early)), task(), run=run)
    assert run.spent.total_tokens == 5


@everywhere
async def test_a_tool_on_a_thread_can_charge_its_run(system):
    def search() -> bool:
        """Search, for a fee."""
        return run.add_spend(Spent(cost=3.0))

    run = start(Tools(search), call("search"), budget=Budget(max_cost=3))
    assert (await run.result).reason == "budget-exhausted"


@everywhere
async def test_only_a_spent_can_be_charged(system):
    async def work(run):
        with pytest.raises(TypeError, match="Spent"):
            run.add_spend(5)

    result = await Run.start(work).result
    assert (result.outcome, result.spent) == ("completed", None)
