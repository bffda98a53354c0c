"""What only a cluster can show: spread, and workers, nodes and parents that die."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
from collections import Counter

import psutil
import pytest

from retinue import AgentType, Session, Subagents, System

from support import ray_children as child
from support.ray_children import Parent, call, ended, lines, note, noted, task
from support.ray_nodes import ADDRESS, HEAD, SECOND, Node

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.timeout(180)]

RARE = {"rare": {"rare": 1}}
PARENT_PROGRAM = """
import asyncio, sys
from retinue import System
from retinue.integrations.ray import RayPool, worker_system
from support import ray_children as child

async def main():
    async with System() as system, RayPool(child.Builder(worker_system)) as pool:
        async with child.Parent(system, pool.spawn) as parent:
            command = "setsid sleep 1000 & echo $! >> log; wait"
            await parent.calls(child.task(child.runs_a_command, log=sys.argv[1], command=command))

asyncio.run(main())
"""


def is_unknown(result):
    return result.is_error and "outcome is unknown" in result.content


async def test_200_children_answer_from_both_nodes(system, pool, monkeypatch):
    monkeypatch.setattr("retinue.integrations.ray.placement.PATIENCE", 60)  # however busy the machine is
    async with Parent(system, pool.spawn, max_live=200) as parent:
        results = await parent.calls(*(task(child.locates_itself, number=n) for n in range(200)))
        assert parent.run.spent.total_tokens == 200 * child.PRICE.total_tokens
    numbers, nodes, processes = zip(*(json.loads(result.content) for result in results), strict=True)
    assert numbers == tuple(range(200))
    assert Counter(nodes) == {HEAD: 100, SECOND: 100}
    assert len(set(processes)) == 2


async def test_tokens_share_ray_calls(system, pool, monkeypatch):
    from retinue.integrations.ray import cluster

    real_call, calls = cluster.call, []
    monkeypatch.setattr(cluster, "call", lambda *arguments: calls.append(1) or real_call(*arguments))
    async with Parent(system, pool.spawn) as parent:
        [result] = await parent.calls(task(child.streams, count=5000))
    assert result.content == "streamed" and 0 < len(calls) < 50


async def test_a_killed_worker_loses_only_its_own_children(system, pool, tmp_path, monkeypatch):
    monkeypatch.setattr("retinue.integrations.ray.placement.PATIENCE", 60)
    logs, go = [tmp_path / f"log-{n}" for n in range(4)], tmp_path / "go"
    with Session(tmp_path / "parent.jsonl") as session:
        async with Parent(system, pool.spawn, session=session) as parent:
            pending = parent.calls(*(task(child.waits_in_tool, log=log, after=go) for log in logs))
            pids = [int((await noted(log))[0]) for log in logs]
            for _ in logs:
                await parent.sees(
                    lambda event: event.type == "subagent" and event.inner.type == "tool-started"
                )
            os.kill(pids[0], signal.SIGKILL)
            await parent.sees_state("done")
            note(go)
            results = await pending
            again = await parent.calls(*(task(child.locates_itself, number=n) for n in range(4)))
        outcomes = [
            record.payload["outcome"] for record in session.records() if record.type == "subagent-settled"
        ]
    assert pids.count(pids[0]) == 2
    for pid, result in zip(pids, results, strict=True):
        if pid == pids[0]:
            assert is_unknown(result) and "Working on it." in result.content
        else:
            assert result.content == "waited"
    assert [len(lines(log)) for log in logs] == [1] * 4, "a lost child was run again"
    assert outcomes.count("unknown") == 2
    assert {json.loads(result.content)[1] for result in again} == {HEAD, SECOND}


async def test_a_lost_child_gives_back_its_question_and_its_turn(system, pool, tmp_path):
    asker, holder = tmp_path / "asker", tmp_path / "holder"
    async with Parent(system, pool.spawn, max_requests=1) as parent:
        await parent.calls(task(child.asks_and_hangs, log=asker))
        await parent.calls(task(child.says, text="never", started=holder, after=tmp_path / "never"))
        for pid in {*await noted(asker), *await noted(holder)}:
            os.kill(int(pid), signal.SIGKILL)
        await parent.sees_state("done")
        await parent.sees_state("done")
        assert await parent.subagents.pending_questions() == []
        lost, fresh = await parent.calls(
            call("task_wait", agent_id="worker-1"), task(child.says, text="next")
        )
    assert is_unknown(lost) and fresh.content == "next"


async def test_a_killed_node_hangs_nothing_and_a_new_one_is_used(make_pool, tmp_path):
    def rare_node(ip):
        return Node(ip, f"--address={ADDRESS}", "--num-cpus=0", '--resources={"rare": 1}')

    doomed, sibling, go = tmp_path / "doomed", tmp_path / "sibling", tmp_path / "go"
    node = rare_node("127.0.0.4")
    try:
        async with (
            System() as system,
            make_pool(resources=RARE) as pool,
            Parent(system, pool.spawn) as parent,
        ):
            pending = parent.calls(
                task(child.waits_in_tool, "rare", log=doomed),
                task(child.waits_in_tool, log=sibling, after=go),
            )
            await noted(doomed)
            await noted(sibling)
            node.kill()
            await parent.sees_state("done")
            note(go)
            lost, survivor = await pending
            assert is_unknown(lost) and survivor.content == "waited"
            pending = parent.calls(task(child.locates_itself, "rare", number=0))
            node = await asyncio.to_thread(rare_node, "127.0.0.5")
            [result] = await pending
            assert json.loads(result.content)[1] == "127.0.0.5"
            assert len(lines(doomed)) == 1
    finally:
        node.kill()


async def test_no_eligible_node_is_an_error_result(make_pool):
    pool = make_pool(resources={"rare": {"GPU": 2}}, start_timeout=0.5)
    async with System() as system, pool, Parent(system, pool.spawn) as parent:
        [result] = await parent.calls(task(child.says, "rare", text="never"))
    assert result.is_error and "no node" in result.content and "GPU=2" in result.content


@pytest.mark.guarantee("cancel.window")
async def test_a_child_waiting_for_a_node_can_be_cancelled(make_pool):
    pool = make_pool(resources={"rare": {"GPU": 2}}, start_timeout=1000)
    async with System() as system, pool, Parent(system, pool.spawn) as parent:
        pending = parent.calls(task(child.says, "rare", text="never"))
        await parent.sees(lambda event: event.type == "subagent")
        await parent.subagents.cancel_children()
        [result] = await pending
    assert "cancelled before it started" in result.content


async def test_children_do_not_wait_for_a_worker_that_has_no_room(make_pool, monkeypatch):
    monkeypatch.setattr("retinue.integrations.ray.placement.PATIENCE", 0.1)
    pool = make_pool(workers=2, resources={"rare": {f"node:{SECOND}": 1}}, start_timeout=1000)
    async with System() as system, pool, Parent(system, pool.spawn) as parent:
        results = await parent.calls(*(task(child.locates_itself, "rare", number=n) for n in range(4)))
    assert [json.loads(result.content)[1] for result in results] == [SECOND] * 4


async def test_a_build_that_workers_cannot_import_is_named(tmp_path, monkeypatch):
    from retinue.integrations.ray import RayPool

    (tmp_path / "only_here.py").write_text("def build(spec): ...")
    with RayPool(print):  # connected first, or Ray would give its workers this path too
        monkeypatch.syspath_prepend(tmp_path)
    build = __import__("only_here").build
    async with System() as system, RayPool(build) as pool, Parent(system, pool.spawn) as parent:
        [result] = await parent.calls(task(child.says, text="never"))
    assert result.is_error and "No module named 'only_here'" in result.content


async def test_a_spec_that_cannot_be_sent_fails_only_its_own_call(system, pool):
    types = [
        AgentType("worker", "Works."),
        AgentType("rare", "Holds a lock.", extras={"lock": threading.Lock()}),
    ]
    bad, good = await Subagents(system, types=types, spawn=pool.spawn).execute_tool_calls(
        [task(child.says, "rare", text="never"), task(child.says, text="fine")]
    )
    assert bad.is_error and "lock" in bad.content and good.content == "fine"


async def test_leaving_the_pool_stops_its_children_and_ends_its_workers(make_pool, tmp_path):
    willing, stubborn = tmp_path / "willing", tmp_path / "stubborn"
    async with System() as system:
        pool = make_pool(workers=1, shutdown_grace=3)
        async with Parent(system, pool.spawn) as parent:
            async with pool:
                pending = parent.calls(
                    task(child.waits_in_tool, log=willing),
                    task(child.ignores_stops, log=stubborn, after=tmp_path / "never"),
                )
                [pid] = await noted(willing)
                await noted(stubborn)
            stopped, killed = await pending
            [late] = await parent.calls(task(child.says, text="never"))
    assert "was cancelled" in stopped.content and is_unknown(killed) and "not open" in late.content
    await ended(pid)


def test_a_pool_outlives_an_event_loop(make_pool):
    async def delegate(text):
        async with System() as system, Parent(system, pool.spawn) as parent:
            [result] = await parent.calls(task(child.says, text=text))
        return result.content

    with make_pool() as pool:
        assert [asyncio.run(delegate(text)) for text in "ab"] == ["a", "b"]


async def test_children_stop_when_the_parents_process_dies(tmp_path):
    log = tmp_path / "log"
    with subprocess.Popen([sys.executable, "-c", PARENT_PROGRAM, str(log)]) as parent:
        try:
            worker, command = await noted(log, 2)
            assert psutil.pid_exists(int(worker)) and psutil.pid_exists(int(command))
        finally:
            parent.kill()
    await ended(worker)
    await ended(command)


def test_the_example_runs():
    done = subprocess.run([sys.executable, "examples/ray/fan_out.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = [int(line.split()[0]) for line in done.stdout.splitlines() if " primes from " in line]
    assert sum(counts) == 33_860  # the primes below 400,000


@pytest.mark.parametrize(("address", "variable"), [("local", ""), (None, "local"), ("auto", "local")])
def test_it_never_starts_a_cluster(address, variable, monkeypatch):
    from retinue.integrations.ray import RayPool

    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("ray.init was called"))
    monkeypatch.setenv("RAY_ADDRESS", variable)
    with pytest.raises(ValueError, match="would start a cluster"), RayPool(print, address=address):
        pass
