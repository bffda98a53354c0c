"""The same run goes on with its whole tree, and no model can tell."""

import asyncio
import shutil
import threading

import pytest

from retinue import AgentLoop, AgentType, Child, CompletionBus, Hooks, Host, Session, Tools, current_run
from retinue.hosting.agents.assignment import Assignment
from retinue.stores.session_files import SessionFiles
from retinue.testing import Scripted
from retinue.transcript import transcript

from support.harness import Model, answer, call, forever, held, subagents, task, virtual_time, wait
from support.projects import Cast, Pause, agent, background, send, stop
from support.restarts import WORKER, Lives, delegate, every_dialect, every_way, standstill

pytestmark = pytest.mark.guarantee("durable.resume")


def relay(request):
    return request.messages[-1].content


@pytest.mark.parametrize("checkpoints", [False, True])
@every_way
@every_dialect
@virtual_time
async def test_only_the_request_in_flight_is_made_again(system, how, dialect, checkpoints, monkeypatch):
    if checkpoints:
        monkeypatch.setattr(transcript, "CHECKPOINT_EVERY", 1)
    waiting = ["Waiting."] * (dialect == "task-background")
    cast = Cast(
        delegate(dialect, "middle"),
        *waiting,
        relay,
        middle=[delegate(dialect, "leaf"), *waiting, relay],
        leaf=[forever, forever, "THE ANSWER"],
    )
    async with Lives(system, cast, how, dialect) as lives:
        first = lives.chat.run("go")
        (await lives.restart()).resume()
        run = (await lives.restart()).resume()
        await standstill()
        assert (run.id, (await run.result).outcome) == (first.id, "completed")
        assert (await run.result).text.count("THE ANSWER") == lives.heard().count("THE ANSWER") == 1
        assert (await lives.chat.resume().result).text == (await run.result).text
        assert any(b'"checkpoint"' in line for line in lives.store.read("c", "")) == checkpoints
    assert cast["leaf"].requests == [cast["leaf"].requests[0]] * 3
    assert len(cast.root.requests) == len(cast["middle"].requests) == 2 + len(waiting)


@every_way
@every_dialect
@pytest.mark.parametrize("answered", [False, True], ids=["open", "answered"])
@virtual_time
async def test_a_question_is_put_once_and_its_answer_reaches_the_child(system, how, dialect, answered):
    waiting = ["Waiting."] * (dialect == "task-background")
    turns = [answer("worker-1", "Blue."), wait("worker-1")]
    turns.insert(answered, forever)
    cast = Cast(job=[call("ask_parent", question="Which colour?"), *[forever] * answered, relay])
    cast.root.turns = [delegate(dialect, "job"), *turns]

    def until_asked(request):
        if "Which colour?" not in request.messages[-1].content:
            cast.root.turns.insert(0, until_asked)
            return "Waiting."
        turn = cast.root.turns.pop(0)
        return turn(request) if callable(turn) else turn

    cast.root.turns[1:1] = [until_asked] * len(waiting)
    async with Lives(system, cast, how, dialect) as lives:
        lives.chat.run("go")
        assert (await lives.resumed()).outcome == "completed"
        assert lives.heard().count("Which colour?") == 1
    assert [result.content for result in cast.results("job")] == ["Blue."]


@every_way
@virtual_time
async def test_a_child_that_was_told_to_stop_is_not_resumed(system, how):
    async def deaf(request):
        try:
            await working(request)
        finally:
            await asyncio.sleep(5)

    working = Pause()
    cast = Cast(background("job", "worker"), working.after(stop("worker-1")), job=[deaf])
    async with Lives(system, cast, how) as lives:
        lives.chat.run("go")
        assert (await lives.resumed()).outcome == "completed"
    assert len(cast["job"].requests) == 1


@every_way
@virtual_time
async def test_a_continued_agent_goes_on_in_its_second_generation(system, how):
    cast = Cast(
        agent("job", "worker"), send("worker-1", "More."), "Waiting.", job=["first", forever, "second"]
    )
    async with Lives(system, cast, how) as lives:
        lives.chat.run("go")
        await lives.resumed()
    assert [each["result"] for each in cast.notifications()] == ["second"]
    assert cast["job"].requests[1] == cast["job"].requests[2]


@every_way
@virtual_time
async def test_a_fork_goes_on_with_its_parents_prefix(system, how, tmp_path):
    root, fork = Model(agent("branch off", "fork"), relay), Model(forever, "forked answer")

    async def model(request):
        own = fork if "branch off" in request.messages[-1].content else root
        return await own.complete(request, lambda text: None)

    async with Lives(system, Scripted(model), how, workspace=True, root=tmp_path) as lives:
        lives.chat.run("go")
        assert (await lives.resumed()).text.startswith("forked answer")
    assert fork.requests[0] == fork.requests[1]


@every_way
@every_dialect
@virtual_time
async def test_a_new_prompt_reports_the_old_children_as_interrupted(system, how, dialect):
    cast = Cast(delegate(dialect, "job"), job=[forever])
    async with Lives(system, cast, how, dialect) as lives:
        first = lives.chat.run("go")
        run = (await lives.restart()).run("Something else.")
        assert ((await run.result).outcome, run.id == first.id) == ("completed", False)
        assert lives.heard().count("worker-1 was interrupted") == 1
    assert len(cast["job"].requests) == 1


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("can_resume", [False, True])
@virtual_time
async def test_an_agent_loop_resumes_the_children_that_it_can_rebuild(
    system, tmp_path, in_background, can_resume
):
    parent, child = Model(task(), *["Waiting."] * in_background, relay), Model(forever, "THE ANSWER")

    def build(spec, start):
        own = current_run().session.child(spec.agent_id)
        return Child(start(AgentLoop([child], session=own)), own.path)

    def loop(session):
        provider = subagents(
            system,
            lambda spec: build(spec, lambda loop: loop.run(spec.prompt)),
            resume=(lambda spec: build(spec, AgentLoop.resume)) if can_resume else None,
            background=in_background,
        )
        bus = CompletionBus(system) if in_background else None
        return AgentLoop([parent], provider=provider, session=session, bus=bus, system=system)

    with Session(tmp_path / "before" / "s.jsonl") as session:
        first = loop(session).run("go")
        await standstill()
        shutil.copytree(tmp_path / "before", tmp_path / "after", ignore=shutil.ignore_patterns("*.writer"))
        first.cancel()
        await first.drained
    with Session(tmp_path / "after" / "s.jsonl") as session:
        run = loop(session).resume()
        await run.drained
    assert run.id == first.id
    assert ("THE ANSWER" if can_resume else "worker-1 was interrupted") in (await run.result).text
    assert child.requests == [child.requests[0]] * (1 + can_resume)


@virtual_time
async def test_subagents_resumes_all_its_children_though_max_live_has_been_lowered(system, tmp_path):
    def loop(session, max_live):
        def build(spec, start):
            own = session.child(spec.agent_id)
            return Child(start(AgentLoop([child], session=own)), own.path)

        provider = subagents(
            system,
            lambda spec: build(spec, lambda loop: loop.run(spec.prompt)),
            resume=lambda spec: build(spec, AgentLoop.resume),
            max_live=max_live,
        )
        return AgentLoop([parent], provider=provider, session=session)

    parent, child = Model([task("one"), task("two")]), Model(forever, forever, "An answer.", "An answer.")
    with Session(tmp_path / "before" / "s.jsonl") as session:
        first = loop(session, 2).run("go")
        await standstill()
        shutil.copytree(tmp_path / "before", tmp_path / "after", ignore=shutil.ignore_patterns("*.writer"))
        first.cancel()
        await first.drained
    with Session(tmp_path / "after" / "s.jsonl") as session:
        await loop(session, 1).resume().drained
    assert [each.content for each in parent.seen("tool")] == ["An answer."] * 2


async def test_a_large_transcript_is_read_off_the_event_loop(tmp_path, monkeypatch):
    with Session(path := tmp_path / "large.jsonl") as session:
        for _ in range(20):
            session.append("note", "x" * 100_000)
    readers, read_back = set(), SessionFiles.read_back
    monkeypatch.setattr(
        SessionFiles, "read_back", lambda *given: readers.add(threading.current_thread()) or read_back(*given)
    )
    async with Host(Model(), workspace=False) as host:
        assert (await host.run("go", session=path).result).text == "done"
    assert readers and threading.current_thread() not in readers


@pytest.mark.parametrize("last_line", [b"subagent-question", b"subagent-answered"])
@virtual_time
async def test_a_crash_shortens_neither_a_long_question_nor_a_long_refusal(system, last_line):
    question, refusal = "Which? " * 500 + "Say.", "None. " * 500 + "Stop."
    decline = answer("worker-1", decline=True, reason=refusal)

    def parent(request):
        heard = [message for message in request.messages if message.role == "tool"]
        return [task("job", "worker"), decline, wait("worker-1"), "done"][len(heard)]

    cast = Cast(*[parent] * 8, job=[call("ask_parent", question=question), relay, relay])
    async with Lives(system, cast, dialect="task") as first:
        await first.chat.run("go").result
    second = Lives(system, cast, dialect="task")
    second.store = first.store.after_a_crash(last_line)
    async with second:
        assert (await second.chat.resume().result).text == "done"
        assert question in second.heard() and refusal in second.chat.messages[-2].content


@pytest.mark.parametrize("is_passed_on", [False, True])
@pytest.mark.parametrize("is_repeated", [False, True])
@virtual_time
async def test_the_answer_to_a_question_from_before_a_crash_reaches_no_other(
    system, is_repeated, is_passed_on
):
    questions, outcomes = iter(["Delete 3 files?", "Delete 300 files?"]), {}

    async def confirm() -> None:
        """Asks."""
        outcomes[question] = await current_run().ask_parent(question := next(questions))

    async def lead(run, prompt):
        await run.delegate("worker", prompt)

    name = "lead" if is_passed_on else "worker"
    turns = [turn for text in ("Yes.", "No.") for turn in (answer(f"{name}-1", text), wait(f"{name}-1"))]
    cast = Cast(task("job", name), forever, *turns, job=[call("confirm")] * (2 - is_repeated))
    tools, agents = (
        Tools(confirm, safe_to_repeat=["confirm"] * is_repeated),
        [WORKER, AgentType("lead", "Leads.", code=lead)],
    )
    async with Lives(system, cast, dialect="task", tools=tools, allow=["confirm"], agents=agents) as lives:
        lives.chat.run("go")
        assert (await lives.resumed()).outcome == "completed"
    assert outcomes["Delete 300 files?"].content == {"answer": "No."}


@virtual_time
async def test_an_answer_does_not_reach_the_question_that_follows_one_that_nobody_asks_again(system):
    outcomes = []

    async def ask(run):
        if len(outcomes) < 2:
            outcomes.append(run.ask_parent(["Delete 3 files?", "Delete 300 files?"][len(outcomes)]))

    async def slowly(request):
        await asyncio.sleep(0.5)
        return answer("worker-1", "Yes.")

    async def working(request):
        await ask(current_run())
        await forever()

    cast = Cast(task("job"), forever, slowly, wait("worker-1"), answer("worker-1", "No."), job=[working] * 2)
    async with Lives(system, cast, dialect="task") as lives:
        lives.chat.run("go")
        await lives.resumed()
    assert outcomes[1].get().content == {"answer": "No."}


@pytest.mark.parametrize("dialect", ["agent", "task-background"])
@virtual_time
async def test_a_parent_hears_of_a_background_child_that_fails_to_resume(system, dialect, monkeypatch):
    def spawn(_):
        raise OSError("its disk has gone")

    start = background("job", "worker") if dialect == "agent" else task("job")
    async with Lives(system, Cast(start, "Waiting.", job=[forever]), dialect=dialect) as lives:
        lives.chat.run("go")
        chat = await lives.restart()
        monkeypatch.setattr(Assignment, "spawn", spawn)
        assert (await chat.resume().result).outcome == "completed"
        assert lives.heard().count("its disk has gone") == 1


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("pause", [0, 5])
@virtual_time
async def test_a_loops_next_run_hears_an_answer_that_was_being_reviewed_at_a_cancel(
    system, background, pause
):
    model, hooks = Model(task("job")), Hooks(child_ended=lambda run, result: asyncio.sleep(2))
    provider, children = held(system, background=background)
    children.release("job")
    bus = CompletionBus(system) if background else None
    loop = AgentLoop([model], provider=provider, bus=bus, hooks=hooks)
    run = loop.run("go")
    await asyncio.sleep(1)
    run.cancel()
    await run.result
    await asyncio.sleep(pause)
    for prompt in "again", "and again":
        await loop.run(prompt).result
        assert sum("answer to job" in each.content for each in model.requests[-1].messages) == 1


@every_dialect
@pytest.mark.parametrize("restarts", [False, True])
@virtual_time
async def test_the_next_run_hears_an_answer_that_was_being_reviewed_at_a_cancel(system, dialect, restarts):
    async def lead(run, prompt):
        return "THE ANSWER"

    async def review(run, result):
        await asyncio.sleep(2)

    options = {"agents": [AgentType("lead", "Leads.", code=lead)], "hooks": Hooks(child_ended=review)}
    async with Lives(system, Cast(delegate(dialect, "job", "lead")), "leave", dialect, **options) as lives:
        lives.chat.run("go")
        await standstill()
        await lives.chat.cancel()
        await asyncio.sleep(5)
        await (await lives.restart() if restarts else lives.chat).run("again").result
        assert lives.heard().count("THE ANSWER") == 1
