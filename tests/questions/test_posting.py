"""A question as the child's side sees it: outcomes, refusals, sweeping and the snapshot."""

import asyncio
import time

import pytest

from retinue import AgentLoop, Child, System, Tools, ask_parent
from retinue.protocol import QuestionOutcome

from support.family import COLOUR, Family
from support.harness import (
    Model,
    answer,
    begin,
    call,
    events_of,
    everywhere,
    held,
    of_type,
    on_threads,
    one,
    start,
    subagents,
    task,
    virtual_time,
    wait,
)


@pytest.mark.guarantee("question.post")
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("schema", "reply", "expected"),
    [
        (None, {"answer": "Blue."}, QuestionOutcome("accept", {"answer": "Blue."})),
        (COLOUR, {"fields": {"colour": "blue"}}, QuestionOutcome("accept", {"colour": "blue"})),
        ({"type": "object"}, {"fields": {}}, QuestionOutcome("accept", {})),
        (None, {"decline": True, "reason": "Yours."}, QuestionOutcome("decline", reason="Yours.")),
        (COLOUR, {"decline": True, "reason": "Yours."}, QuestionOutcome("decline", reason="Yours.")),
    ],
)
@everywhere
async def test_the_outcome_has_the_shape_of_an_elicitation(system, background, schema, reply, expected):
    family = Family(system, background=background)
    outcome = await family.with_question(schema=schema)
    assert not (await family.one(answer("worker-1", **reply))).is_error
    assert await outcome == expected


@pytest.mark.guarantee("question.post")
@on_threads
async def test_a_thread_can_ask_and_block(system):
    family = Family(system)
    batch = await family.start("a")
    asking = asyncio.create_task(
        asyncio.to_thread(lambda: family.subagents.post_question("worker-1", "Which?").get(10))
    )
    await batch
    await family.one(answer("worker-1", "Blue."))
    assert (await asking).content == {"answer": "Blue."}


@pytest.mark.guarantee("question.post")
@everywhere
async def test_an_async_spawn_can_ask_before_there_is_a_child(system):
    async def spawn(spec):
        outcome = await provider.post_question(spec.agent_id, "Which model?")
        return Child(start(None, outcome.content["answer"]))

    provider = subagents(system, spawn)
    assert "Which model?" in (await one(provider, task())).content
    results = await begin(provider, answer("worker-1", "The small one."), wait("worker-1"))
    assert results[1].content == "The small one."


@pytest.mark.guarantee("question.post")
@everywhere
async def test_a_child_that_stops_listening_leaves_its_question_open(system):
    family = Family(system)
    outcome = await family.with_question()
    listener = asyncio.ensure_future(outcome)
    await asyncio.sleep(0)
    listener.cancel()
    await family.one(answer("worker-1", "Blue."))
    assert (await outcome).action == "accept"


@pytest.mark.guarantee("question.refusal")
@pytest.mark.parametrize(
    ("agent_id", "message", "schema", "cause"),
    [
        ("worker-9", "Which?", None, "id"),
        (None, "Which?", None, "id"),
        ("worker-1", "", None, "blank"),
        ("worker-1", " \n\t", None, "blank"),
        ("worker-1", None, None, "blank"),
        ("worker-1", "Which?", {"type": "colour"}, "schema"),
        ("worker-1", "Which?", "object", "schema"),
        ("worker-1", "Which?", {"default": object()}, "schema"),
        ("worker-1", "Which?", {"$schema": 7}, "schema"),
        ("worker-1", "Which?", {"properties": {"a": {"pattern": "("}}}, "schema"),
    ],
)
@virtual_time
async def test_a_bad_question_is_cancelled_at_once_and_disturbs_nobody(
    system, agent_id, message, schema, cause
):
    family = Family(system)
    batch = await family.start("a")
    outcome = await family.subagents.post_question(agent_id, message, schema)
    assert (outcome.action, outcome.content) == ("cancel", None)
    assert cause in outcome.reason
    family.children.release("a")
    assert (await batch)[0].content == "answer to a"


@pytest.mark.guarantee("question.refusal")
@everywhere
async def test_a_finished_agent_cannot_ask(system):
    provider = subagents(system)
    await one(provider, task())
    outcome = await provider.post_question("worker-1", "Which?")
    assert outcome.action == "cancel" and outcome.reason


@pytest.mark.guarantee("question.refusal")
@everywhere
async def test_a_second_question_is_refused_and_the_first_stands(system):
    family = Family(system)
    first = await family.with_question()
    second = await family.subagents.post_question("worker-1", "And the size?")
    assert second.action == "cancel" and "already" in second.reason
    await family.one(answer("worker-1", "Blue."))
    assert (await first).content == {"answer": "Blue."}


@pytest.mark.guarantee("question.refusal")
@everywhere
async def test_the_stream_never_shows_a_refused_question_as_the_open_one(system):
    family = Family(system)
    await family.with_question()
    await family.subagents.post_question("worker-1", "And the size?")
    family.run.cancel()
    changes = of_type(await events_of(family.run), "agent")
    assert [change.text for change in changes if change.state == "asking"] == ["Which colour?"]


@pytest.mark.guarantee("question.refusal")
async def test_a_run_with_no_parent_is_told_to_decide_for_itself():
    model = Model(call("ask_parent", question="Which?"))
    run = AgentLoop([model], provider=Tools(ask_parent)).run("go")
    assert (await run.ask_parent("Which?")).action == "cancel"
    await run.result
    [result] = model.seen("tool")
    assert result.is_error and "no parent" in result.content


ENDINGS = {
    "the child answers": lambda family: family.children["a"].release(),
    "the child fails": lambda family: family.children["a"].release(ValueError("broken")),
    "the child is cancelled": lambda family: family.children["a"].run.cancel(),
    "all children are cancelled": lambda family: family.subagents.cancel_children(),
    "the parent is cancelled": lambda family: family.run.cancel(),
}


@pytest.mark.guarantee("question.swept")
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("ending", ENDINGS)
@everywhere
async def test_an_open_question_is_cancelled_when(system, ending, background):
    family = Family(system, background=background)
    outcome = await family.with_question()
    ENDINGS[ending](family)
    assert (await outcome).action == "cancel" and (await outcome).reason
    assert await family.subagents.pending_questions() == []


@pytest.mark.guarantee("question.swept")
@virtual_time
async def test_a_child_that_will_not_stop_loses_its_question_and_can_ask_no_other(system):
    family = Family(system, cancel_grace=5)
    family.children["a"].stubborn = True
    outcome = await family.with_question()
    await family.subagents.cancel_children()
    assert (await outcome).action == "cancel"
    assert (await family.subagents.post_question("worker-1", "While stopping?")).action == "cancel"
    assert "unknown" in (await family.one(wait("worker-1"))).content
    assert (await family.subagents.post_question("worker-1", "While wedged?")).action == "cancel"
    family.children.release("a")


@pytest.mark.guarantee("question.swept")
@pytest.mark.parametrize("last_turn", ["I am leaving.", RuntimeError("the model is down")])
@everywhere
async def test_a_parent_that_ends_cancels_the_question_and_stops_the_child(system, last_turn):
    provider, children = held(system)
    run = start(provider, task("a"), last_turn)
    await children.started("a")
    assert (await provider.post_question("worker-1", "Which?")).action == "cancel"
    await run.drained
    assert (await children["a"].run.result).outcome == "cancelled"


@pytest.mark.guarantee("question.swept")
async def test_leaving_the_system_resolves_open_questions_and_refuses_new_ones():
    async with System() as system:
        family = Family(system)
        outcome = await family.with_question()
    assert outcome.get(0).action == "cancel"
    assert (await family.subagents.post_question("worker-1", "Now?")).action == "cancel"


@pytest.mark.guarantee("question.snapshot")
@on_threads
async def test_the_snapshot_follows_a_question_from_pending_to_gone(system):
    family = Family(system)
    await family.unparked("a", "b")
    before = time.time()
    await family.ask("worker-2", "Which\ncolour?\x1b " + "x" * 500)
    await family.ask("worker-1", "Which size?")

    long, short = await family.subagents.pending_questions()
    assert (long.agent_id, long.status, short.agent_id) == ("worker-2", "pending", "worker-1")
    assert long.message.startswith("Which colour? x") and len(long.message) <= 200
    assert long.token != short.token
    assert before <= long.asked_at <= short.asked_at <= time.time()

    await family.one(wait("worker-1"))
    assert await family.statuses() == {"worker-1": "delivered", "worker-2": "delivered"}
    await family.one(answer("worker-2", "Blue."))
    assert await family.statuses() == {"worker-1": "delivered"}


@pytest.mark.guarantee("question.snapshot")
@everywhere
async def test_the_snapshot_has_only_this_providers_questions(system):
    family, other = Family(system), Family(system)
    await family.with_question()
    await other.start("a")
    assert await other.subagents.pending_questions() == []
