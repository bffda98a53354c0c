"""Leaving a `System` that is busy, and cancelling its tasks."""

import asyncio
import contextlib
import itertools
import random
import threading

import pytest

from retinue import AgentLoop, AgentType, Child, CompletionBus, Subagents, System, Tools, ask_parent
from retinue.protocol import ToolCall
from retinue.testing import Scripted

from support.fault_stories import Cast, task
from support.harness import Model, forever, virtual_time
from support.projects import agent
from support.replicas import Replicas, visit


class Load:
    """Conversations that never finish: trees three deep, with questions and slow spawns."""

    def __init__(self, system, seed):
        self.system, self.random = system, random.Random(seed)
        self.runs, self.requests, self.numbers = [], 0, itertools.count()
        self.threshold, self.busy = self.random.randrange(100, 900), threading.Event()
        self.pools = [
            Subagents(
                system,
                types=[AgentType("worker", "Works.")],
                spawn=self.spawn,
                inner=Tools(ask_parent),
                background=background,
                max_live=150,
            )
            for background in (False, True)
        ]

    def start(self, prompt="0"):
        loop = AgentLoop(
            [Scripted(self.model)],
            provider=self.random.choice(self.pools),
            bus=CompletionBus(self.system),
            max_rounds=10**6,
            max_identical_calls=10**6,
        )
        self.runs.append(run := loop.run(prompt))
        return run

    def spawn(self, spec):
        async def later():
            await asyncio.sleep(0)
            return Child(self.start(spec.prompt))

        return later() if self.random.random() < 0.5 else Child(self.start(spec.prompt))

    async def model(self, request):
        self.requests += 1
        if self.requests == self.threshold:
            self.busy.set()
        await asyncio.sleep(0)
        depth = int(request.messages[0].content[0])
        if depth and self.random.random() < 0.4:
            return self.random.choice(["Done.", [ToolCall("", "ask_parent", '{"question": "Which?"}')]])
        if depth == 3:
            return "Done."
        return [task(f"{depth + 1} {next(self.numbers)}") for _ in range(3)]

    def check_over(self):
        assert self.system.stragglers == ()
        assert all(run.result.done() and run.drained.done() for run in self.runs)
        assert {run.result.get().reason for run in self.runs} <= {None, "shutdown"}
        # The pool of workers is the process's, and an earlier test's may still be idle in it.
        left = {thread.name for thread in threading.enumerate()} - {"retinue-worker"}
        assert not [name for name in left if name.startswith("retinue-")]


@pytest.mark.guarantee("cancel.shutdown")
@pytest.mark.parametrize("seed", range(8))
async def test_leaving_under_load_stops_everything_and_starts_nothing(log, seed):
    async with System(shutdown_grace=50) as system:
        load = Load(system, seed)
        for _ in range(30):
            load.start()
        await asyncio.to_thread(load.busy.wait)
        requests = load.requests
    load.check_over()
    assert load.requests == requests
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert log == []


@pytest.mark.parametrize("seed", range(4))
def test_leaving_while_other_threads_start_runs_resolves_them_all(seed):
    def keep_starting():
        while not (run := load.start()).result.done():
            with contextlib.suppress(TimeoutError):
                run.result.get(0.001)

    with System(shutdown_grace=50) as system:
        load = Load(system, seed)
        threads = [threading.Thread(target=keep_starting) for _ in range(3)]
        for thread in threads:
            thread.start()
        load.busy.wait()
    for thread in threads:
        thread.join()
    assert system.stragglers == ()
    assert {run.result.get(5).reason for run in load.runs} <= {None, "shutdown"}
    assert all(run.drained.done() for run in load.runs)


@pytest.mark.guarantee("cancel.shutdown")
async def test_a_child_that_will_not_stop_is_named_among_many_that_do(log):
    async def parent():
        await cast.call(task("stubborn"))

    async with System(shutdown_grace=1) as system:
        load, cast = Load(system, 0), Cast(system, background=False, grace=30)
        cast.start(parent)
        await cast.began.wait()
        for _ in range(10):
            load.start()
        await asyncio.to_thread(load.busy.wait)
    cast.release.set()
    assert "worker-1" in system.stragglers
    assert all(run.result.done() and run.drained.done() for run in cast.runs + load.runs)
    assert any("Still working at shutdown" in line and "worker-1" in line for line in log)


@pytest.mark.guarantee("durable.suspend")
@pytest.mark.parametrize("worker", [False, True])
@pytest.mark.parametrize("order", [list, reversed])
@virtual_time
async def test_a_shutdown_that_cancels_every_task_leaves_a_stored_tree_to_be_resumed(system, worker, order):
    loop = asyncio.get_running_loop()
    async with Replicas(system, Model(agent("Work.", "worker"), forever, "Worked.", "Done.")) as replicas:
        ours = len(loop.tasks)
        async with replicas.make(worker=worker) as host:
            await visit(host, lambda chat: chat.send("Go."))
            await asyncio.sleep(1)
            for each in order(loop.tasks[ours:]):
                each.cancel()
            await asyncio.sleep(1)
        async with (await replicas.host()).conversation(id="c") as chat:
            assert (await chat.resume().result).text == "Done."
            assert chat.messages[-2].content.startswith("Worked.")
