"""Questions and answers in the parent's transcript."""

import asyncio

import pytest

from retinue import CompletionBus, Session

from support.family import COLOUR, Family, asker, payloads
from support.harness import answer, events_of, everywhere, of_type, start, subagents, task, wait

pytestmark = pytest.mark.guarantee("transcript.records")


@everywhere
async def test_a_question_and_its_answer_are_recorded_once_each_and_an_interim_settles_nothing(system):
    family = Family(system)
    await family.with_question(schema=COLOUR)
    [pending] = await family.subagents.pending_questions()
    await family.begin(wait("worker-1"), answer("worker-1", fields={"coats": 2}))
    await family.one(answer("worker-1", fields={"colour": "blue"}, id="reply"))

    common = {"agent-id": "worker-1", "token": pending.token}
    assert family.records("subagent-question") == [
        {**common, "call-id": "start-a", "message": "Which colour?", "schema": COLOUR}
    ]
    assert family.records("subagent-answered") == [
        {**common, "call-id": "reply", "action": "accept", "content": '{"colour":"blue"}'}
    ]
    assert family.records("subagent-settled") == []

    await family.end("a")
    await family.begin(wait("worker-1"), wait("worker-1"))
    assert [record["call-id"] for record in family.records("subagent-settled")] == ["start-a"]


@everywhere
async def test_a_decline_is_recorded_with_its_reason(system):
    family = Family(system)
    await family.with_question()
    await family.one(answer("worker-1", decline=True, reason="Yours."))
    [record] = family.records("subagent-answered")
    assert (record["action"], record["content"], record["reason"]) == ("decline", None, "Yours.")
    assert family.records("subagent-question")[0]["schema"] is None


@everywhere
async def test_the_call_that_carried_a_question_is_named_even_if_it_was_for_a_sibling(system):
    family = Family(system)
    await family.unparked("a", "b")
    await family.ask("worker-1")
    await family.one(wait("worker-2", id="carrier"))
    first, second = family.records("subagent-question")
    assert second["call-id"] == "carrier" and first["token"] != second["token"]


@everywhere
async def test_a_question_that_came_as_a_turn_names_no_call(system):
    session = Session()
    provider = subagents(system, asker, background=True)
    await start(
        provider, task("Which?"), *["Not now."] * 5, bus=CompletionBus(system), session=session
    ).result
    [record] = payloads(session, "subagent-question")
    assert "call-id" not in record
    [end] = payloads(session, "subagent-answered")
    assert (end["action"], end["call-id"]) == ("cancel", "")


@everywhere
async def test_a_question_that_the_model_reads_is_recorded_even_if_its_child_has_just_ended(system):
    parked, returning, may_return = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def on_unpark(**_):
        returning.set()
        await may_return.wait()

    family = Family(system, on_child_park=lambda **_: parked.set(), on_child_unpark=on_unpark)
    batch = await family.start("a")
    await parked.wait()
    outcome = await family.ask("worker-1")
    await returning.wait()
    family.children.release("a")
    await outcome
    may_return.set()
    assert "Which colour?" in (await batch)[0].content
    assert [record["call-id"] for record in family.records("subagent-question")] == ["start-a"]


@everywhere
async def test_records_hold_excerpts_while_both_sides_get_the_whole_text(system):
    family = Family(system)
    batch = await family.start("a")
    outcome = await family.ask("worker-1", "q" * 5000)
    assert "q" * 5000 in (await batch)[0].content
    await family.one(answer("worker-1", "a" * 5000))
    assert (await outcome).content == {"answer": "a" * 5000}
    assert 2000 < len(family.records("subagent-question")[0]["message"]) <= 2048
    assert 2000 < len(family.records("subagent-answered")[0]["content"]) <= 2048


@pytest.mark.guarantee("transcript.shielded")
@everywhere
async def test_records_that_cannot_be_written_become_log_events(system):
    family = Family(system)
    batch = await family.start("a")
    family.session.close()
    outcome = await family.ask("worker-1")
    await batch
    assert not (await family.one(answer("worker-1", "Blue."))).is_error
    assert (await outcome).action == "accept"

    family.run.cancel()
    logs = " ".join(event.message for event in of_type(await events_of(family.run), "log"))
    assert "subagent-question" in logs and "subagent-answered" in logs
