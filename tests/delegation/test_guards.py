import asyncio

import pytest

from retinue import Child

from support.harness import begin, echo, everywhere, held, idle_run, one, start, subagents, task

guarantee = pytest.mark.guarantee


async def refusals(provider, *calls, **options):
    return [(await one(provider, each, **options)).is_error for each in calls]


@guarantee("guard.max-live")
@everywhere
async def test_the_fifth_child_is_refused_at_once_and_never_queued(system):
    provider, children = held(system)
    batch = begin(provider, *map(task, "abcd"))
    await children.started(*"abcd")
    refused = await one(provider, task("e"))
    assert refused.is_error and "4 agents" in refused.content and "yourself" not in refused.content
    children.release(*"abcdf")
    await batch
    assert not (await one(provider, task("f"))).is_error
    assert [spec.prompt for spec in children.specs] == list("abcdf")


@guarantee("guard.max-live")
@everywhere
async def test_a_shared_provider_caps_the_tree_and_tells_a_leaf_to_do_the_work(system):
    def delegating():
        return start(provider, task("deeper"), lambda request: request.messages[-1].content)

    provider = subagents(system, lambda spec: Child(delegating()), max_live=3)
    text = (await delegating().result).text
    assert "3 agents" in text and "yourself" in text


@guarantee("guard.identical")
@everywhere
async def test_the_fourth_identical_brief_is_refused(system):
    provider = subagents(system)
    assert await refusals(provider, task("a"), task(" a\n"), task("a", label="new")) == [False] * 3
    refused = await one(provider, task("a "))
    assert refused.is_error and "3 times" in refused.content
    assert await refusals(provider, task("a", "reviewer"), task("A")) == [False, False]


@guarantee("guard.identical")
@everywhere
async def test_a_failed_spawn_counts(system):
    spawned = []
    provider = subagents(system, spawned.append, max_identical_spawns=2)
    await refusals(provider, task(), task())
    assert "same prompt" in (await one(provider, task())).content
    assert len(spawned) == 2


@guarantee("guard.identical")
@everywhere
async def test_a_max_live_refusal_does_not_count(system):
    provider, children = held(system, max_live=1, max_identical_spawns=1)
    batch = begin(provider, task("a"))
    await children.started("a")
    assert await refusals(provider, task("b"), task("b")) == [True, True]
    children.release("a", "b")
    await batch
    assert await refusals(provider, task("b"), task("b")) == [False, True]


@guarantee("guard.identical")
@pytest.mark.parametrize(("scope", "refused_again"), [("run", False), ("composer", True)])
@everywhere
async def test_the_count_lasts_for_its_scope(system, scope, refused_again):
    provider = subagents(system, max_identical_spawns=1, identical_spawn_scope=scope)
    first = idle_run(system)
    assert await refusals(provider, task(), task(), run=first) == [False, True]
    first.cancel()
    await first.drained
    assert await refusals(provider, task(), run=idle_run(system)) == [refused_again]


@guarantee("guard.atomic")
@everywhere
async def test_many_runs_at_once_get_exactly_the_room_there_is(system):
    provider, children = held(system, max_live=7)
    prompts = [str(number) for number in range(40)]
    batches = [begin(provider, task(prompt), run=idle_run(system)) for prompt in prompts]
    returning = asyncio.as_completed(batches)
    for _ in range(33):
        assert (await next(returning))[0].is_error
    children.release(*prompts)
    assert [(await rest)[0].is_error for rest in returning] == [False] * 7
    assert sorted(spec.agent_id for spec in children.specs) == [f"worker-{n}" for n in range(1, 8)]


@guarantee("guard.atomic")
@everywhere
async def test_identical_calls_in_one_batch_are_counted_one_by_one(system):
    results = await begin(subagents(system, echo, max_live=10), *(task() for _ in range(10)))
    assert [result.is_error for result in results] == [False] * 3 + [True] * 7
