"""`task_answer` and `task_wait`, used well and badly."""

import pytest

from retinue import AgentLoop, Child
from retinue.protocol import RunResult, ToolCall

from support.family import COLOUR, Family, is_interim
from support.harness import (
    Model,
    answer,
    begin,
    everywhere,
    idle_run,
    one,
    start,
    subagents,
    task,
    virtual_time,
    wait,
)


@pytest.mark.guarantee("question.answer")
@pytest.mark.parametrize(
    ("schema", "reply", "advice"),
    [
        (None, {}, "exactly one"),
        (None, {"answer": "  "}, "exactly one"),
        (None, {"answer": 7}, "text"),
        (None, {"answer": "Blue.", "decline": True, "reason": "No."}, "exactly one"),
        (None, {"decline": "yes", "reason": "No."}, "true or false"),
        (None, {"decline": False, "reason": "No."}, "exactly one"),
        (None, {"fields": {"colour": "blue"}}, "`answer`"),
        (None, {"answer": "Blue.", "and then": "paint"}, "cut off"),
        (COLOUR, {"answer": "Blue."}, "`fields`"),
        (COLOUR, {"answer": "Blue.", "fields": {"colour": "blue"}}, "exactly one"),
        (COLOUR, {"fields": "blue"}, "JSON object"),
        (COLOUR, {"fields": {"coats": 2}}, "'colour' is a required"),
        (COLOUR, {"fields": {"colour": None}}, "colour"),
        (COLOUR, {"fields": {"colour": "blue", "coats": "two"}}, "integer"),
        (COLOUR, {"fields": {"colour": "blue", "coats": True}}, "integer"),
        ({"$ref": "#/$defs/missing"}, {"fields": {"colour": "blue"}}, "schema cannot be applied"),
        ({"$ref": "#"}, {"fields": {"colour": "blue"}}, "schema cannot be applied"),
        (
            {"properties": {"n": {"multipleOf": 0.5}}, "required": ["colour"]},
            {"fields": {"n": 10**400}},
            "Not ",
        ),
    ],
)
@virtual_time
async def test_a_refused_answer_says_why_and_leaves_the_question_open(system, schema, reply, advice):
    family = Family(system)
    outcome = await family.with_question(schema=schema)
    refusal = await family.one(answer("worker-1", **reply))
    assert refusal.is_error and advice in refusal.content
    assert not outcome.done()

    await family.one(answer("worker-1", decline=True, reason="I give up."))
    assert (await outcome).action == "decline"


@pytest.mark.guarantee("question.answer")
@pytest.mark.parametrize(
    "padding", [{"fields": {}}, {"fields": None, "decline": False, "reason": ""}, {"reason": "Why."}]
)
@virtual_time
async def test_empty_values_beside_an_answer_are_ignored(system, padding):
    family = Family(system)
    outcome = await family.with_question()
    await family.one(answer("worker-1", "Blue.", **padding))
    assert (await outcome).content == {"answer": "Blue."}


@pytest.mark.guarantee("question.answer")
@pytest.mark.parametrize("order", [1, -1], ids=["answer first", "wait first"])
@pytest.mark.parametrize("background", [False, True])
@everywhere
async def test_an_answer_and_a_wait_in_one_batch_work_in_either_order(system, order, background):
    family = Family(system, background=background)
    outcome = await family.with_question()
    batch = family.begin(*[answer("worker-1", "Blue."), wait("worker-1")][::order])
    family.children["a"].release(f"Painted: {(await outcome).content['answer']}")
    confirmation, result = (await batch)[::order]
    assert not confirmation.is_error and "Painted" not in confirmation.content
    assert result.content == "Painted: Blue."


@pytest.mark.guarantee("question.answer")
@everywhere
async def test_only_the_first_of_two_answers_counts(system):
    family = Family(system)
    outcome = await family.with_question()
    first, second = await family.begin(answer("worker-1", "Blue."), answer("worker-1", "Red."))
    third = await family.one(answer("worker-1", "Green."))
    assert (await outcome).content == {"answer": "Blue."} and not first.is_error
    for refusal in (second, third):
        assert refusal.is_error and "no open question" in refusal.content and "task_wait" in refusal.content


@pytest.mark.guarantee("question.answer")
@pytest.mark.parametrize("first_was_shown", [True, False])
@everywhere
async def test_a_repeated_answer_is_not_given_to_the_unseen_next_question(system, first_was_shown):
    family = Family(system, background=True)
    await family.with_question()
    if first_was_shown:
        await family.turns()
    await family.one(answer("worker-1", "Blue."))
    second = await family.ask("worker-1", "Which size?")

    refusal = await family.one(answer("worker-1", "Blue."))
    assert refusal.is_error and "task_wait" in refusal.content
    await family.turns()
    await family.one(answer("worker-1", "Large."))
    assert (await second).content == {"answer": "Large."}


@pytest.mark.guarantee("question.answer")
@everywhere
async def test_a_stale_answer_in_the_foreground_is_put_right_by_the_wait_that_it_advises(system):
    family = Family(system)
    await family.unparked("a")
    second = await family.ask("worker-1", "Which size?")
    refusal, waited = await family.begin(answer("worker-1", "Yes."), wait("worker-1"))
    assert refusal.is_error and "Which size?" in waited.content
    await family.one(answer("worker-1", "Large."))
    assert (await second).content == {"answer": "Large."}


@pytest.mark.guarantee("question.answer")
@everywhere
async def test_answering_the_wrong_agent_says_what_to_do(system):
    family = Family(system)
    outcome = await family.with_question("b", "c")
    await family.end("c")
    quiet, ended, unknown = await family.begin(*(answer(f"worker-{n}", "Blue.") for n in (2, 3, 9)))
    assert quiet.is_error and "waiting for an answer: worker-1" in quiet.content
    assert ended.is_error and "already ended" in ended.content
    assert unknown.is_error and "mistyped" in unknown.content
    assert not outcome.done()


@pytest.mark.guarantee("provider.shared")
@everywhere
async def test_another_run_can_neither_answer_nor_wait(system):
    family = Family(system)
    outcome = await family.with_question()
    results = await begin(
        family.subagents, answer("worker-1", "Red."), wait("worker-1"), run=idle_run(system)
    )
    assert all(result.is_error and "Which colour?" not in result.content for result in results)
    assert not outcome.done()


@pytest.mark.guarantee("question.wait")
@pytest.mark.parametrize(
    "ending",
    [
        "Painted.",
        "",
        ValueError("no paint"),
        RunResult("failed", "Half done.", "max-rounds"),
        RunResult("cancelled"),
    ],
    ids=["answer", "silence", "exception", "limit", "cancelled"],
)
@everywhere
async def test_a_wait_gives_what_the_task_call_would_have_however_often(system, ending):
    direct = Family(system)
    direct.children["a"].release(ending)
    expected = await direct.one(task("a"))

    family = Family(system)
    await family.unparked("a")
    parked = family.begin(wait("worker-1"))
    await family.end("a", ending)
    results = [*await parked, await family.one(wait("worker-1")), await direct.one(wait("worker-1"))]
    assert {(result.content, result.is_error) for result in results} == {
        (expected.content, expected.is_error)
    }


@pytest.mark.guarantee("question.wait")
@everywhere
async def test_an_answer_too_long_to_show_is_excerpted_in_the_same_words_each_time(system):
    provider = subagents(system, lambda spec: Child(start(None, "word " * 5000)))
    model = Model(task(), wait("worker-1"), wait("worker-1"))
    await AgentLoop([model], provider=provider).run("go").result
    [content] = {result.content for result in model.seen("tool")}
    assert "excerpt" in content


@pytest.mark.guarantee("question.wait")
@everywhere
async def test_an_id_from_an_earlier_run_is_known_and_for_another_the_likely_causes_are_named(system):
    model = Model(task(), "First run.", [wait("worker-1"), wait("worker-2")])
    loop = AgentLoop([model], provider=subagents(system))
    await loop.run("one").result
    await loop.run("two").result
    first, again, refusal = model.seen("tool")
    assert again.content == first.content
    assert refusal.is_error and all(cause in refusal.content for cause in ("mistyped", "another", "refused"))


@pytest.mark.guarantee("question.wait")
@everywhere
async def test_neither_tool_takes_a_slot_or_counts_in_a_guard(system):
    family = Family(system, max_live=1, max_identical_spawns=2)
    await family.with_question()
    assert all(map(is_interim, await family.begin(*(wait("worker-1") for _ in range(5)))))
    assert not (await family.one(answer("worker-1", "Blue."))).is_error
    await family.end("a")
    assert (await family.one(task("a"))).content == "answer to a"
    assert family.children.specs[-1].agent_id == "worker-2"


@pytest.mark.guarantee("question.wait")
@pytest.mark.parametrize("repeated", [wait("worker-1"), answer("worker-1", "Blue.")], ids=["wait", "answer"])
@everywhere
async def test_the_repeated_call_guard_exempts_both(system, repeated):
    result = await start(subagents(system), task(), *[repeated] * 6, max_identical_calls=2).result
    assert (result.outcome, result.tool_uses) == ("completed", 7)


@pytest.mark.guarantee("task.strict")
@pytest.mark.parametrize("tool", ["task_wait", "task_answer"])
@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("{}", "agent-id"),
        ('{"agent-id": 1}', "agent-id"),
        ("[]", "JSON object"),
        ('{"agent_id": "worker-1"}', "agent-id"),
    ],
)
@virtual_time
async def test_malformed_arguments_are_error_results(system, tool, arguments, advice):
    result = await one(subagents(system), ToolCall("c", tool, arguments))
    assert result.is_error and advice in result.content
