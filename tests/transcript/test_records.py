import asyncio
import errno
import json
import shutil

import pytest

from retinue import AgentLoop, Child, Run, Session
from retinue.backends import BackendError
from retinue.protocol import Reply, Spent

from support.harness import (
    Model,
    answer,
    begin,
    call,
    events_of,
    everywhere,
    held,
    idle_run,
    of_type,
    one,
    records,
    start,
    subagents,
    task,
    virtual_time,
    wait,
)
from support.tool_calls import Recorder

guarantee = pytest.mark.guarantee


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def recorded_children(system, session, *turns):
    def spawn(spec):
        own = session.child(spec.agent_id)
        return Child(start(None, *turns, prompt=spec.prompt, session=own), own.path)

    return subagents(system, spawn)


@pytest.fixture
def break_disk(monkeypatch):
    """Writing fails until the returned function is called. Swapping the file would race with a retry."""

    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def break_it():
        monkeypatch.setattr("retinue.stores.session_files.disk.write_at", refuse)
        return monkeypatch.undo

    return break_it


@guarantee("transcript.records")
@everywhere
async def test_a_delegation_is_recorded_once_and_before_the_model_sees_its_answer(system, path):
    with Session(path) as session:
        provider = recorded_children(system, session, Reply("found", spent=Spent(input_tokens=3)))
        turns = task("a", id="c1", label="Look"), wait("worker-1"), lambda _: str(len(records(path)))
        run = start(provider, *turns, session=session)
        await run.drained
    ids = {"agent-id": "worker-1", "call-id": "c1"}
    assert records(path, "subagent-spawned") == [
        {
            **ids,
            "agent-type": "worker",
            "prompt": "a",
            "label": "Look",
            "child-path": "run.jsonl.d/worker-1.jsonl",
        }
    ]
    assert records(path, "subagent-settled") == [
        {**ids, "outcome": "completed", "result": "found", "spent": {"input-tokens": 3}}
    ]
    assert [line["type"] for line in records(path)[: int(run.result.get().text)]] == [
        *(
            "session",
            "run-started",
            "message",
            "message",
            "subagent-spawned",
        ),
        *("subagent-settled", "message", "message", "message"),
    ]


@guarantee("transcript.records")
@everywhere
async def test_nothing_is_invented_and_nothing_is_cut(system, path):
    prompt = "é" * 5000
    with Session(path) as session:
        await start(subagents(system), task(prompt), session=session).drained
    [spawned], [settled] = records(path, "subagent-spawned"), records(path, "subagent-settled")
    assert (spawned["prompt"], spawned["child-path"]) == (prompt, "")
    assert "label" not in spawned and "spent" not in settled
    assert settled["result"] == f"answer to {prompt}"


@guarantee("transcript.records")
@everywhere
async def test_an_interim_result_settles_nothing_and_the_settle_names_the_starting_call(system, path):
    provider, children = held(system)
    with Session(path) as session:
        run = idle_run(system, session=session)
        batch = begin(provider, task("a", id="start"), run=run)
        await children.started("a")
        provider.post_question("worker-1", "Which?")
        await batch
        assert not records(path, "subagent-settled")
        await one(provider, answer("worker-1", "This."), run=run)
        children.release("a")
        await one(provider, wait("worker-1"), run=run)
    assert [settled["call-id"] for settled in records(path, "subagent-settled")] == ["start"]


@guarantee("transcript.records")
@virtual_time
async def test_children_that_fail_or_are_cancelled_settle_and_a_refused_call_does_not(system, path):
    provider, children = held(system, max_live=2)
    with Session(path) as session:
        run = start(provider, [*map(task, "abc")], session=session)
        await children.started("a", "b")
        await asyncio.sleep(1)
        children["a"].release(BackendError("gone"))
        await children["a"].run.drained
        run.cancel()
        await run.drained
    assert len(records(path, "subagent-spawned")) == 2
    assert [settled["outcome"] for settled in records(path, "subagent-settled")] == ["failed", "cancelled"]


@guarantee("transcript.alone")
@pytest.mark.parametrize("dropped", [None, "call-id"])
@everywhere
async def test_a_parent_replays_without_its_childrens_files(system, path, dropped):
    with Session(path) as session:
        first = AgentLoop(
            [Model(task())], provider=recorded_children(system, session, "found"), session=session
        )
        await first.run("one").drained
    shutil.rmtree(f"{path}.d")
    lines = records(path)
    for line in lines:
        line["payload"].pop(dropped, None)
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))

    model = Model()
    with Session(path) as session:
        assert (await AgentLoop([model], session=session).run("two").result).outcome == "completed"
    assert model.requests[0].messages[:-1] == first.messages


@guarantee("transcript.alone")
@everywhere
async def test_a_spawn_line_alone_reserves_its_id(system, path):
    payload = {"agent-id": "worker-7", "agent-type": "worker", "prompt": "a", "child-path": "gone.jsonl"}
    path.write_text(json.dumps({"v": 1, "id": 1, "ts": 0, "type": "subagent-spawned", "payload": payload}))
    provider, children = held(system)
    children.release("b")

    async def parent():
        await one(provider, task("b"))

    with Session(path) as session:
        await Run.start(parent, session=session).drained
    assert children.specs[0].agent_id == "worker-8"


@guarantee("transcript.shielded")
@everywhere
async def test_a_record_that_cannot_be_written_becomes_a_log_event(system, path, break_disk):
    async def parent():
        break_disk()
        return (await one(subagents(system), task("a"))).content

    with Session(path) as session:
        events = await events_of(Run.start(parent, session=session))
    assert (events[-1].outcome, events[-1].text) == ("completed", "answer to a")
    errors = " ".join(log.message for log in of_type(events, "log") if log.level == "error")
    assert "subagent-spawned" in errors and "subagent-settled" in errors


@guarantee("transcript.shielded")
@everywhere
async def test_a_loop_runs_no_call_that_it_could_not_store_and_catches_up_later(system, path, break_disk):
    repairs, provider = [], Recorder()
    with Session(path) as session:
        model = Model(lambda _: repairs.append(break_disk()) or call("pay"))
        loop = AgentLoop([model], provider=provider, session=session)
        result = await loop.run("one").result
        assert (result.reason, provider.batches) == ("transcript-error", [])
        repairs.pop()()
        assert (await loop.run("two").result).outcome == "completed"
        assert session.messages() == list(loop.messages)
