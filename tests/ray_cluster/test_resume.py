"""With `resume`, a child goes on from its transcript when its worker, its node or its parent is lost."""

import asyncio
import json
import os
import signal
import subprocess
import sys

import pytest

from retinue import AgentLoop, Hooks, Session, Subagents, System
from retinue.protocol import Reply
from retinue.testing import Scripted

from support import ray_children as child
from support.ray_children import PRICE, Builder, Parent, call, lines, note, noted, task
from support.ray_nodes import ADDRESS, Node

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.timeout(240)]
guarantee = pytest.mark.guarantee

PARENT_PROGRAM = """
import asyncio, sys
from retinue import AgentLoop, Session, Subagents, System
from retinue.integrations.ray import RayPool, worker_system
from retinue.testing import Scripted
from support import ray_children as child

async def script(request):
    return [child.task(child.keeps_a_session, folder=sys.argv[1], steps=["write-1", "write-2"])]

async def main():
    async with System() as system, RayPool(child.Builder(worker_system)) as pool:
        subagents = Subagents(system, types=child.TYPES, spawn=pool.spawn)
        with Session(f"{sys.argv[1]}/parent.jsonl") as session:
            await AgentLoop([Scripted(script)], provider=subagents, session=session).run("Go.").result

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def make_resuming_pool(make_pool):
    from retinue.integrations.ray import worker_system

    return lambda **options: make_pool(resume=Builder(worker_system, resumes=True), **options)


@pytest.fixture(scope="module")
def pool(make_resuming_pool, system):
    with make_resuming_pool(workers=1) as pool:
        yield pool


async def kill_at(step, count=1):
    os.kill(int((await noted(step, count))[-1]), signal.SIGKILL)


@guarantee("durable.effects")
async def test_a_child_goes_on_and_repeats_only_what_is_safe(system, pool, tmp_path):
    seen = []
    hooks = Hooks(
        before_tool=lambda call: seen.append(call.id) if call.name == "write" else None,
        child_started=lambda run: seen.append("started"),
        child_ended=lambda run, result: seen.append(result.outcome),
    )
    steps = ["write-1", "write-2", "read-3", "write-4"]
    for name in ("write-1", "write-4"):
        note(tmp_path / f"{name}.go")
    async with Parent(system, pool.spawn, hooks=hooks) as parent:
        pending = parent.calls(task(child.keeps_a_session, folder=tmp_path, steps=steps))
        for name in ("write-2", "read-3"):
            # A worker takes with it the usage that it has yet to report.
            await parent.sees(
                lambda event, name=name: getattr(getattr(event, "inner", 0), "call_id", 0) == name
            )
            await on_record(tmp_path / "child.jsonl", name)
            await kill_at(tmp_path / name)
        await noted(tmp_path / "read-3", 2)
        note(tmp_path / "read-3.go")
        [result] = await pending
        assert parent.run.spent.total_tokens == 5 * PRICE.total_tokens
    first, cut_short, *rest = json.loads(result.content)
    assert [first, *rest] == ["write-1 done", "read-3 done", "write-4 done"]
    assert "outcome is unknown" in cut_short
    assert [len(lines(tmp_path / name)) for name in steps] == [1, 1, 2, 1]
    assert sorted(seen) == ["completed", "started", "write-1", "write-2", "write-4"]


async def on_record(path, text):
    while not any(text in line for line in lines(path)):
        await asyncio.sleep(0.005)


@guarantee("durable.effects")
async def test_a_child_whose_node_is_lost_goes_on_on_another(make_resuming_pool, tmp_path):
    def rare_node(ip):
        return Node(ip, f"--address={ADDRESS}", "--num-cpus=0", '--resources={"spare": 1}')

    nodes = [rare_node("127.0.0.6")]
    pool = make_resuming_pool(resources={"rare": {"spare": 1}}, start_timeout=200)
    note(tmp_path / "write-2.go")
    try:
        async with System() as system, pool, Parent(system, pool.spawn) as parent:
            pending = parent.calls(
                task(child.keeps_a_session, "rare", folder=tmp_path, steps=["write-1", "write-2"])
            )
            await noted(tmp_path / "write-1")
            nodes[0].kill()
            nodes.append(await asyncio.to_thread(rare_node, "127.0.0.7"))
            [result] = await pending
    finally:
        for node in nodes:
            node.kill()
    cut_short, second = json.loads(result.content)
    assert "outcome is unknown" in cut_short and second == "write-2 done"
    assert len(lines(tmp_path / "write-1")) == 1


@guarantee("durable.effects")
async def test_a_child_in_postgres_goes_on_once_the_lost_worker_s_claim_has_run_out(
    system, pool, tmp_path, dsn
):
    note(tmp_path / "write-2.go")
    async with Parent(system, pool.spawn) as parent:
        pending = parent.calls(
            task(child.keeps_a_session, folder=tmp_path, steps=["write-1", "write-2"], dsn=dsn)
        )
        await kill_at(tmp_path / "write-1")
        [result] = await pending
    assert not result.is_error, result.content
    cut_short, second = json.loads(result.content)
    assert "outcome is unknown" in cut_short and second == "write-2 done"
    assert len(lines(tmp_path / "write-1")) == 1


async def test_a_child_whose_transcript_is_held_waits_and_can_be_cancelled(system, pool, tmp_path):
    start = task(child.keeps_a_session, folder=tmp_path, steps=["write-1"])
    with Session(tmp_path / "child.jsonl"):
        async with Parent(system, pool.resume) as parent:
            pending = parent.calls(start)
            await noted(tmp_path / "builds", 2)
            await parent.subagents.cancel_children()
            [result] = await pending
    assert "cancelled" in result.content and not lines(tmp_path / "write-1")


async def test_an_open_question_outlives_the_worker(system, pool, tmp_path):
    note(tmp_path / "write-1.go")
    async with Parent(system, pool.spawn) as parent:
        steps = ["write-1", "ask_parent"]
        [interim] = await parent.calls(task(child.keeps_a_session, folder=tmp_path, steps=steps))
        await on_record(tmp_path / "child.jsonl", "Which branch?")
        await kill_at(tmp_path / "write-1")
        await parent.sees(
            lambda event: "goes on elsewhere" in getattr(getattr(event, "inner", 0), "message", "")
        )
        _, result = await parent.calls(
            call("task_answer", agent_id="worker-1", answer="main"), call("task_wait", agent_id="worker-1")
        )
    assert "Which branch?" in interim.content and json.loads(result.content) == ["write-1 done", "main"]


@guarantee("durable.effects")
async def test_a_child_with_nothing_on_record_is_not_begun_again(system, pool, tmp_path):
    async with Parent(system, pool.spawn) as parent:
        pending = parent.calls(task(child.keeps_a_session, folder=tmp_path, steps=["write-1"], stored=False))
        await kill_at(tmp_path / "write-1")
        [result] = await pending
    assert result.is_error and "outcome is unknown" in result.content and "could not go on" in result.content
    assert len(lines(tmp_path / "write-1")) == 1


async def test_a_child_that_kills_its_workers_is_given_up(system, pool, tmp_path, monkeypatch):
    monkeypatch.setattr("retinue.integrations.ray.proxy.MAX_RESUMES", 1)
    async with Parent(system, pool.spawn) as parent:
        [result] = await parent.calls(task(child.keeps_a_session, folder=tmp_path, steps=["read-crash"]))
    assert result.is_error and "outcome is unknown" in result.content
    assert len(lines(tmp_path / "read-crash")) == 2


@guarantee("durable.resume")
async def test_a_child_goes_on_after_its_parent_s_process_died(system, pool, tmp_path):
    async def script(request):
        return Reply(request.messages[-1].content, spent=PRICE)

    with subprocess.Popen([sys.executable, "-c", PARENT_PROGRAM, str(tmp_path)]) as first:
        try:
            [worker] = await noted(tmp_path / "write-1")
            await on_record(tmp_path / "parent.jsonl", "subagent-spawned")
        finally:
            first.kill()
    await child.ended(worker)
    note(tmp_path / "write-2.go")
    subagents = Subagents(system, types=child.TYPES, spawn=pool.spawn, resume=pool.resume)
    with Session(tmp_path / "parent.jsonl") as session:
        loop = AgentLoop([Scripted(script)], provider=subagents, session=session, system=system)
        result = await loop.resume().result
        [settled] = [each.payload for each in session.records() if each.type == "subagent-settled"]
    cut_short, second = json.loads(result.text)
    assert "outcome is unknown" in cut_short and second == "write-2 done"
    assert len(lines(tmp_path / "write-1")) == 1
    assert (settled["spent"]["input-tokens"], result.spent.input_tokens) == (21, 28)
