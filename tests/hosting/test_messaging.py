"""`send_message` to an agent that is running, asking or finished."""

import pytest

from retinue import Host, Session, Tools, current_run
from retinue.protocol import Reply, Spent

from support.family import COLOUR, payloads
from support.harness import answer, call, everywhere, wait
from support.projects import Cast, Pause, agent, agent_id_in, background, play, project, send, stop

pytestmark = pytest.mark.guarantee("agent.send")
FIRST = "general-purpose-1"


def costing(text, tokens):
    return Reply(text, spent=Spent(input_tokens=tokens))


def history(model):
    """The last line of each message in its latest request."""
    return [
        message.content.splitlines()[-1] for message in model.requests[-1].messages[1:] if message.content
    ]


@everywhere
async def test_a_running_agent_reads_it_before_its_next_request_even_if_it_was_finishing(system, tmp_path):
    working = Pause("Finished.")
    cast = Cast(
        background("a", name="ada"),
        working.after([send("ada", "One."), send(FIRST, "Two.")]),
        working.releasing(),
        a=[working, "Both done."],
    )
    await play(cast, tmp_path, system)
    assert history(cast["a"]) == ["a", "Finished.", "One.", "Two."]
    assert [each["result"] for each in cast.notifications()] == ["Both done."]


@everywhere
async def test_a_message_sent_in_the_turn_that_starts_the_agent_is_read_once(system, tmp_path):
    cast = Cast([background("a", name="ada"), send("ada", "And this.")])
    await play(cast, tmp_path, system)
    assert history(cast["a"]).count("And this.") == 1


@everywhere
async def test_an_agent_waiting_on_a_prose_question_takes_it_as_the_answer(system, tmp_path):
    cast = Cast(agent("a"), send(FIRST, "Blue."), a=[call("ask_parent", question="Which colour?")])
    await play(cast, tmp_path, system)
    assert [result.content for result in cast.results("a")] == ["Blue."]
    assert len(cast["a"].seen("user")) == len(cast.notifications()) == 1


@everywhere
async def test_it_does_not_answer_a_question_that_has_a_schema(system, tmp_path):
    async def pick() -> dict:
        """Asks for a colour."""
        return (await current_run().ask_parent("Which?", COLOUR)).content

    cast = Cast(agent("a"), send(FIRST, "Hurry."), answer(FIRST, fields={"colour": "blue"}), a=[call("pick")])
    await play(cast, tmp_path, system, tools=Tools(pick), allow=["pick"])
    assert history(cast["a"]) == ["a", '{"colour":"blue"}', "Hurry."]


@everywhere
async def test_a_finished_agent_resumes_in_the_background_with_its_history_and_id(system, tmp_path):
    cast = Cast(agent("a"), send(FIRST, "More.", id="resume", summary="the rest"), a=["First.", "Second."])
    await play(cast, tmp_path, system)
    assert cast.results()[1].content.startswith("STATUS: started") and agent_id_in(cast.results()[1]) == FIRST
    assert history(cast["a"]) == ["a", "First.", "More."]
    [end] = cast.notifications()
    assert (end["task-id"], end["tool-use-id"], end["result"]) == (FIRST, "resume", "Second.")
    assert "the rest" in end["summary"]


@everywhere
async def test_each_generation_is_billed_and_delivered_to_the_run_that_resumed_it(system, tmp_path):
    cast = Cast(agent("a"), a=[costing("First.", 1), costing("Second.", 10), costing("Third.", 100)])
    session = Session()
    async with Host(cast, root=tmp_path, system=system) as host, host.conversation(session=session) as chat:
        results = [await chat.run("go").result]
        for _ in range(2):
            cast.root.turns = [send(FIRST)]
            results.append(await chat.run("again").result)
    assert [result.spent.input_tokens for result in results] == [1, 10, 100]
    assert [each["result"] for each in cast.notifications()] == ["Second.", "Third."]
    assert [each["spent"]["input-tokens"] for each in payloads(session, "subagent-settled")] == [1, 10, 100]


@everywhere
async def test_a_resume_can_be_repeated_and_waited_for_and_each_is_said_once(system, tmp_path):
    cast = Cast(agent("a"), *[[send(FIRST, f"Again {n}."), wait(FIRST)] for n in range(4)], a=list("01234"))
    await play(cast, tmp_path, system)
    reports = [result.content[0] for result in cast.results()[::2]]
    assert reports == list("01234")
    assert not {each["result"] for each in cast.notifications()} - set("1234")


@everywhere
async def test_a_resume_waits_for_a_slot(system, tmp_path):
    busy = Pause()
    cast = Cast(
        agent("a"),
        background("b"),
        send(FIRST, "Taken."),
        busy.releasing(wait("general-purpose-2")),
        a=["First."],
        b=[busy],
    )
    await play(cast, tmp_path, system, max_live=1)
    assert "queued" in cast.results()[2].content
    assert history(cast["a"]) == ["a", "First.", "Taken."]


@everywhere
async def test_a_name_reaches_the_newest_agent_that_was_given_it(system, tmp_path):
    cast = Cast(
        agent("a", name="ada"), agent("b", name="ada"), [send(FIRST, "By id."), send("ada", "By name.")]
    )
    await play(cast, tmp_path, system)
    assert (history(cast["a"])[-1], history(cast["b"])[-1]) == ("By id.", "By name.")


@everywhere
async def test_an_agent_that_was_just_stopped_goes_on_as_a_new_generation(system, tmp_path):
    working = Pause()
    cast = Cast(
        background("a"),
        working.after([stop(FIRST), send(FIRST, "Do this instead.")]),
        a=[working, "Did that."],
    )
    await play(cast, tmp_path, system)
    assert [each["status"] for each in cast.notifications()] == ["killed", "completed"]
    assert history(cast["a"]) == ["a", "Do this instead."]


@pytest.mark.parametrize(
    ("to", "cause"),
    [
        ("Explore-1", "one-shot"),
        ("scout", "one-shot"),
        ("nobody", "no agent"),
        ("general-purpose-3", "no agent"),
    ],
)
@everywhere
async def test_one_shot_agents_strangers_and_grandchildren_are_refused(system, tmp_path, to, cause):
    cast = Cast(agent("a", "Explore", name="scout"), agent("b"), send(to), b=[agent("c")])
    await play(cast, tmp_path, system)
    assert cast.results()[-1].is_error and cause in cast.results()[-1].content
    assert len(cast["a"].requests) == len(cast["c"].requests) == 1


async def test_after_a_restart_it_resumes_with_its_history_and_the_file_as_it_is_now(tmp_path):
    session = tmp_path / "session.jsonl"
    await play(
        Cast(background("a", "reader", name="ada"), a=[costing("First.", 1)]),
        project(tmp_path, reader=""),
        session=session,
    )

    cast = Cast(send("ada", "More."), a=[costing("Second.", 10)])
    result = await play(cast, project(tmp_path, reader="tools: Read"), session=session, prompt="again")
    assert history(cast["a"]) == ["a", "First.", "More."]
    assert cast.tools("a") == {"read_file", "ask_parent"}
    assert [(each["task-id"], each["result"]) for each in cast.notifications()] == [
        ("reader-1", "First."),
        ("reader-1", "Second."),
    ]
    assert result.spent.input_tokens == 10


async def test_after_a_restart_a_child_can_resume_its_own_child_and_no_id_is_reused(tmp_path):
    session = tmp_path / "session.jsonl"
    await play(Cast(agent("a"), a=[agent("b")], b=["First."]), tmp_path, session=session)

    cast = Cast(agent("c"), send(FIRST), a=[send("general-purpose-2", "More.")])
    await play(cast, tmp_path, session=session, prompt="again")
    assert history(cast["b"]) == ["b", "First.", "More."]
    assert agent_id_in(cast.results()[1]) not in (FIRST, "general-purpose-2")


@pytest.mark.parametrize(
    ("lost", "cause"),
    [(".claude/agents/reader.md", "no longer"), ("session.jsonl.d/reader-1.jsonl", "transcript")],
)
async def test_an_agent_whose_file_or_transcript_is_gone_is_refused(tmp_path, lost, cause):
    session = tmp_path / "session.jsonl"
    await play(Cast(agent("a", "reader")), project(tmp_path, reader=""), session=session)
    (tmp_path / lost).unlink()
    cast = Cast(send("reader-1"))
    await play(cast, tmp_path, session=session, prompt="again")
    assert cast.results()[-1].is_error and cause in cast.results()[-1].content
