import asyncio

import pytest

from retinue import AgentType, Child, Policy, Session, Subagents, ToolRegistry
from retinue.protocol import ToolCall, ToolResult

from support.harness import (
    TYPES,
    answer,
    begin,
    call,
    echo,
    everywhere,
    held,
    idle_run,
    one,
    start,
    subagents,
    task,
    until,
    virtual_time,
    wait,
)
from support.tool_calls import Recorder, names_of

guarantee = pytest.mark.guarantee
OWN_TOOLS = ["task", "task_answer", "task_wait"]


class Inner(Recorder):
    def __init__(self, execute):
        super().__init__("read")
        self.execute_tool_calls = execute


def asking(inner, asked, verdict="once"):
    async def prompt(request):
        asked.append(request.tool)
        return verdict

    return Policy(inner, default="ask", on_permission=prompt)


@guarantee("provider.pair")
@pytest.mark.parametrize(
    ("order", "needs_permission"),
    [("SPR", ["read"]), ("SRP", ["read"]), ("RSP", ["read"])]
    + [(order, ["read", "task"]) for order in ("PSR", "PRS", "RPS")],
)
@everywhere
async def test_providers_stack_in_any_order(system, order, needs_permission):
    asked, stack = [], Recorder("read")
    layers = {"S": lambda x: subagents(system, inner=x), "P": lambda x: asking(x, asked), "R": ToolRegistry}
    for layer in reversed(order):
        stack = layers[layer](stack)
    assert await names_of(stack) == ["read", *OWN_TOOLS]
    results = await stack.execute_tool_calls([call("read"), task("a")])
    assert [result.content for result in results] == ["ran", "answer to a"]
    assert asked == needs_permission


@guarantee("provider.pair")
@everywhere
async def test_a_denied_delegation_starts_nothing(system):
    provider, children = held(system)
    assert (await one(asking(provider, [], "deny"), task())).is_error
    assert not children.specs


@guarantee("provider.catalogue")
@everywhere
async def test_the_catalogue_hides_inner_tools_with_its_own_names(system):
    inner = Recorder("task", "read", "task_wait", "task_answer")
    provider = subagents(system, inner=inner)
    tools = await provider.tools_for_llm()
    assert [tool.name for tool in tools] == ["read", *OWN_TOOLS]
    agent_type = tools[1].parameters["properties"]["agent-type"]
    assert agent_type["enum"] == ["worker", "reviewer"]
    assert all(f"{kind.name}: {kind.description}" in agent_type["description"] for kind in TYPES)
    assert (await one(provider, task("a"))).content == "answer to a"
    assert not inner.batches


@guarantee("provider.batch")
@everywhere
async def test_foreign_calls_go_first_untouched_and_as_one_batch(system):
    steps = []

    async def execute(calls):
        await asyncio.sleep(0)
        steps.append(list(calls))
        return [ToolResult(each.id, each.arguments) for each in calls]

    def spawn(spec):
        steps.append(spec.prompt)
        return echo(spec)

    calls = [task("a"), ToolCall("x", "read", "not json"), wait("nobody"), call("other"), task("b")]
    results = await subagents(system, spawn, inner=Inner(execute)).execute_tool_calls(calls)
    assert steps == [[calls[1], calls[3]], "a", "b"]
    assert [result.call_id for result in results] == [each.id for each in calls]
    assert [result.is_error for result in results] == [False, False, True, False, False]
    assert [results[index].content for index in (0, 1, 4)] == ["answer to a", "not json", "answer to b"]


@guarantee("provider.batch")
@everywhere
async def test_answers_go_before_the_calls_that_wait(system):
    provider, children = held(system)
    first = begin(provider, task("a"))
    await children.started("a")
    question = provider.post_question("worker-1", "Which?")
    await first
    second = begin(provider, task("b"), wait("worker-1"), answer("worker-1", "This."))
    assert (await question).action == "accept"
    children.release("a", "b")
    assert [result.content for result in await second][:2] == ["answer to b", "answer to a"]


@guarantee("provider.batch")
@pytest.mark.parametrize("fault", [OSError("disk"), asyncio.CancelledError(), [], None, ["a", "b"]], ids=repr)
@everywhere
async def test_a_broken_inner_provider_gives_error_results(system, fault):
    async def execute(calls):
        if isinstance(fault, BaseException):
            raise fault
        return fault

    calls = [call("read"), task("a"), call("read")]
    results = await subagents(system, inner=Inner(execute)).execute_tool_calls(calls)
    assert [(r.call_id, r.is_error) for r in results] == [(c.id, c.name == "read") for c in calls]


@guarantee("provider.batch")
@everywhere
async def test_too_few_inner_results_spoil_only_the_calls_left_out(system):
    async def execute(calls):
        return [ToolResult(calls[1].id, "second")]

    first, second = await begin(subagents(system, inner=Inner(execute)), call("read"), call("read"))
    assert first.is_error
    assert (second.content, second.is_error) == ("second", False)


@guarantee("provider.batch")
@everywhere
async def test_an_empty_batch_and_an_unknown_tool(system):
    provider = subagents(system)
    assert await provider.execute_tool_calls([]) == []
    result = await one(provider, call("fly"))
    assert result.is_error and "fly" in result.content


@guarantee("provider.grants")
@everywhere
async def test_grants_exist_and_are_stored_only_for_a_stack_that_has_some(system):
    policy = asking(Recorder("read"), [], "always")
    for inner, stored in ((None, []), (Recorder("read"), []), (policy, [{"tool": "read"}])):
        provider, session = subagents(system, inner=inner), Session()
        assert hasattr(provider, "grants") == (inner is policy)
        await start(provider, call("read"), session=session).result
        assert [record.payload for record in session.records() if record.type == "grant"] == stored
    assert set(provider.grants) == {"read"}


@guarantee("provider.construction")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"types": []}, "types"),
        ({"types": ["worker"]}, "AgentType"),
        ({"types": [AgentType(" ", "Works.")]}, "name"),
        ({"types": [AgentType("worker", "")]}, "description"),
        ({"types": [*TYPES, TYPES[0]]}, "worker"),
        ({"spawn": None}, "spawn"),
        ({"max_live": 0}, "max_live"),
        ({"max_live": 1.5}, "max_live"),
        ({"max_identical_spawns": 0}, "max_identical_spawns"),
        ({"cancel_grace": 0}, "cancel_grace"),
        ({"drain_grace": -1}, "drain_grace"),
        ({"drain_grace": float("nan")}, "drain_grace"),
        ({"identical_spawn_scope": "tree"}, "tree"),
    ],
)
@everywhere
async def test_nonsense_is_refused_when_built(system, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        Subagents(system, **{"types": TYPES, "spawn": echo, **options})


@guarantee("provider.no-run")
@everywhere
async def test_outside_any_run_it_spawns_waits_and_answers(system):
    provider, children = held(system)
    batch = begin(provider, task("a"))
    await children.started("a")
    assert children["a"].run.parent is None
    question = provider.post_question("worker-1", "Which?")
    assert "Which?" in (await batch)[0].content
    assert not (await one(provider, answer("worker-1", "This."))).is_error
    assert (await question).content == {"answer": "This."}
    children.release("a")
    assert (await one(provider, wait("worker-1"))).content == "answer to a"


@guarantee("provider.shared")
@everywhere
async def test_runs_share_slots_and_ids_and_nothing_else(system):
    provider, children = held(system, max_live=2)
    first, second = idle_run(system), idle_run(system)
    ours = begin(provider, task("a"), run=first)
    await children.started("a")
    theirs = begin(provider, task("b"), run=second)
    await children.started("b")
    assert [spec.agent_id for spec in children.specs] == ["worker-1", "worker-2"]
    assert (await one(provider, task("c"), run=first)).is_error

    question = provider.post_question("worker-1", "Which?")
    assert "Which?" in (await ours)[0].content
    for foreign in (wait("worker-1"), answer("worker-1", "Mine.")):
        assert (await one(provider, foreign, run=second)).is_error
    assert not question.done()

    first.cancel()
    await first.drained
    children.release("b")
    assert (await theirs)[0].content == "answer to b"
    assert (await one(provider, wait("worker-2"), run=idle_run(system))).is_error


@guarantee("provider.shared")
@everywhere
async def test_one_provider_serves_its_own_children(system):
    def relay(request):
        return f"({request.messages[-1].content})"

    def spawn(spec):
        depth = int(spec.prompt)
        turns = [task(str(depth + 1)), relay] if depth < 3 else [spec.agent_id]
        return Child(start(provider, *turns))

    provider = subagents(system, spawn)
    assert (await start(provider, task("1"), relay).result).text == "(((worker-3)))"


@guarantee("provider.abandoned")
@everywhere
async def test_an_abandoned_batch_stops_only_its_own_children(system):
    parked, unparked = [], []
    provider, children = held(
        system,
        on_child_park=lambda call_id, **_: parked.append(call_id),
        on_child_unpark=lambda call_id, **_: unparked.append(call_id),
    )
    run = idle_run(system)
    other = begin(provider, task("kept"), run=run)
    await children.started("kept")
    batch = begin(provider, task("a"), task("b"), wait("worker-1"), run=run)
    await children.started("a", "b")
    await until(lambda: len(parked) == 4)
    batch.cancel()
    with pytest.raises(asyncio.CancelledError):
        await batch
    for prompt in "ab":
        assert (await children[prompt].run.result).outcome == "cancelled"
    children.release("kept")
    assert (await other)[0].content == "answer to kept"
    assert sorted(unparked) == sorted(parked)


@guarantee("provider.abandoned")
@everywhere
async def test_an_answer_outlives_the_batch_that_held_it(system):
    provider, children = held(system)
    batch = begin(provider, task("a"), task("b"))
    await children.started("a", "b")
    children.release("a")
    await children["a"].run.drained
    batch.cancel()
    assert (await one(provider, wait("worker-1"))).content == "answer to a"


@guarantee("provider.abandoned")
@pytest.mark.parametrize("steps", range(0, 16, 2))
@virtual_time
async def test_a_question_outlives_the_batch_that_was_carrying_it(system, steps):
    provider, children = held(system)
    first = begin(provider, task("a"))
    await children.started("a")
    provider.post_question("worker-1", "First?")
    await first
    await one(provider, answer("worker-1", "Yes."))
    text = "x" * 300 + " and so on?"
    provider.post_question("worker-1", text)
    batch = begin(provider, wait("worker-1"))
    for _ in range(steps):
        await asyncio.sleep(0)
    results = [] if batch.cancel() else batch.result()
    await asyncio.wait([batch])
    results.append(await one(provider, wait("worker-1")))
    assert sum(text in result.content for result in results) == 1
