"""How a question reaches a parent that waits in the foreground."""

import asyncio

import pytest

from retinue import AgentLoop

from support.family import COLOUR, Family, asker, is_interim
from support.harness import (
    Children,
    Model,
    answer,
    begin,
    everywhere,
    idle_run,
    subagents,
    task,
    until,
    wait,
)

LONG = "Which colour?\n" + "Some background. " * 40 + "That is all."


@pytest.mark.guarantee("question.wave")
@everywhere
async def test_a_question_releases_every_parked_call(system):
    family = Family(system)
    batch = await family.start("a", "b", "c")
    await family.end("c")
    await family.ask("worker-2", LONG, COLOUR)
    sibling, own, finished = await batch

    assert is_interim(own) and LONG in own.content
    assert "task_answer" in own.content and '"required":["colour"]' in own.content
    assert is_interim(sibling) and LONG not in sibling.content
    assert "worker-1 is still running" in sibling.content and "task_wait" in sibling.content
    assert "worker-2: Which colour?" in sibling.content
    assert finished.content == "answer to c"


@pytest.mark.guarantee("question.wave")
@everywhere
async def test_a_call_whose_spawn_is_still_queued_is_released_too(system):
    children, room = Children(), asyncio.Event()

    async def spawn(spec):
        if spec.prompt == "queued":
            await room.wait()
        return children(spec)

    provider = subagents(system, spawn)
    batch = begin(provider, task("a"), task("queued"))
    await children.started("a")
    provider.post_question("worker-1", "Which?")
    assert all(map(is_interim, await batch))

    room.set()
    children.release("queued")
    results = await begin(provider, answer("worker-1", "Blue."), wait("worker-2"))
    assert results[1].content == "answer to queued"


@pytest.mark.guarantee("question.wave")
@everywhere
async def test_a_question_releases_all_batches_of_its_parent_and_none_of_another(system):
    family = Family(system)
    first, second = await family.start("a"), await family.start("b")
    stranger = begin(family.subagents, task("c"), run=idle_run(system))
    await family.children.started("c")
    await family.ask("worker-1", LONG)

    results = await first + await second
    assert all(map(is_interim, results))
    assert sum(LONG in result.content for result in results) == 1
    family.children.release("c")
    assert (await stranger)[0].content == "answer to c"


@pytest.mark.guarantee("question.wave")
@everywhere
async def test_the_askers_own_call_carries_its_question_when_the_parent_has_two_batches(system):
    family = Family(system)
    first, second = await family.start("a"), await family.start("b")
    await family.ask("worker-2", LONG)
    assert [LONG in result.content for result in await first + await second] == [False, True]


@pytest.mark.guarantee("question.wave")
@everywhere
async def test_each_result_lists_what_else_is_open(system):
    family = Family(system)
    await family.unparked("a", "b", "c")
    await family.ask("worker-1", "Which colour?")
    await family.ask("worker-2", "Which size?")
    for result in await family.begin(*(wait(f"worker-{number}") for number in (1, 2, 3))):
        assert result.content.count("Which colour?") == result.content.count("Which size?") == 1


@pytest.mark.guarantee("question.blunt")
@pytest.mark.parametrize("background", [False, True])
@everywhere
async def test_a_parent_that_owes_an_answer_cannot_park_until_it_has_given_it(system, background):
    family = Family(system, background=background)
    await family.with_question("b")
    for agent_id in ("worker-2", "worker-1", "worker-2"):
        result = await family.one(wait(agent_id))
        assert is_interim(result) and "task_answer" in result.content

    batch = family.begin(answer("worker-1", "Blue."), wait("worker-2"))
    await until(lambda: family.records("subagent-answered"))
    family.children.release("b")
    assert (await batch)[1].content == "answer to b"


@pytest.mark.guarantee("question.blunt")
@everywhere
async def test_answering_one_of_two_questions_is_not_enough_to_park(system):
    family = Family(system)
    await family.with_question("b")
    await family.ask("worker-2", "Which size?")
    _, waited = await family.begin(answer("worker-1", "Blue."), wait("worker-1"))
    assert is_interim(waited) and "Which size?" in waited.content


@pytest.mark.guarantee("question.once")
@pytest.mark.parametrize(
    "next_call", [wait("worker-1"), wait("worker-2"), task("c")], ids=["own", "sibling", "new"]
)
@everywhere
async def test_a_question_asked_while_nothing_is_parked_goes_once_with_the_next_call(system, next_call):
    family = Family(system)
    await family.unparked("a", "b")
    await family.ask("worker-1", LONG)
    first = await family.one(next_call)
    assert is_interim(first) and first.content.count(LONG) == 1

    again = await family.one(wait("worker-1"))
    [line] = [line for line in again.content.splitlines() if "Some background" in line]
    assert "That is all" not in again.content
    assert len(line.partition("worker-1: ")[2]) <= 200


@pytest.mark.guarantee("question.once")
@everywhere
async def test_two_waits_for_the_asker_in_one_batch_carry_it_once(system):
    family = Family(system)
    await family.unparked("a")
    await family.ask("worker-1", LONG)
    results = await family.begin(wait("worker-1"), wait("worker-1"))
    assert [LONG in result.content for result in results] == [True, False]


@pytest.mark.guarantee("question.once")
@everywhere
async def test_a_final_result_carries_no_question_and_does_not_use_it_up(system):
    family = Family(system)
    await family.unparked("a", "b")
    await family.end("b")
    await family.ask("worker-1", LONG)
    assert (await family.one(wait("worker-2"))).content == "answer to b"
    assert LONG in (await family.one(wait("worker-1"))).content


@pytest.mark.guarantee("provider.abandoned")
@everywhere
async def test_a_question_that_an_abandoned_batch_was_carrying_is_not_lost(system):
    returning = asyncio.Event()
    blocked = asyncio.Event()

    async def on_unpark(*, call_id, **_):
        if call_id == "abandoned":
            returning.set()
            await blocked.wait()

    parked = []
    family = Family(
        system, on_child_park=lambda call_id, **_: parked.append(call_id), on_child_unpark=on_unpark
    )
    await family.unparked("a")
    batch = family.begin(wait("worker-1", id="abandoned"))
    await until(lambda: "abandoned" in parked)
    await family.ask("worker-1", LONG)
    await returning.wait()
    batch.cancel()
    await asyncio.wait([batch])
    blocked.set()

    assert LONG in (await family.one(wait("worker-1", id="next"))).content
    assert [record["call-id"] for record in family.records("subagent-question")] == ["start-a", "next"]


@pytest.mark.guarantee("question.wave")
@everywhere
async def test_a_question_too_long_for_a_result_still_says_how_to_answer(system):
    model = Model(task("Is this right? " + "line\n" * 5000), [answer("worker-1", "Yes."), wait("worker-1")])
    await AgentLoop([model], provider=subagents(system, asker)).run("go").result
    interim, _, final = model.seen("tool")
    assert "excerpt" in interim.content and "task_answer" in interim.content
    assert final.content == "I heard: Yes."
