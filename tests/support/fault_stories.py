"""Short conversations that between them reach every handler of every actor.

None assumes that it goes well: each must come to its end whichever handler fails.
"""

import asyncio
import contextlib
import json

from retinue import (
    AgentLoop,
    AgentType,
    Catalog,
    Child,
    CompletionBus,
    Host,
    Run,
    Subagents,
    SystemFailure,
    Tools,
    current_run,
)
from retinue.protocol import Deliverable, ToolCall
from retinue.testing import Scripted

SLOTS = 4


def task(prompt):
    return ToolCall(prompt, "task", json.dumps({"agent-type": "worker", "prompt": prompt}))


def control(tool, agent_id, **more):
    return ToolCall(tool, tool, json.dumps({"agent-id": agent_id, **more}))


async def ask_in_passing() -> str:
    """Asks, and does not wait."""
    current_run().ask_parent("Which one?")
    return "Asked."


async def _hasty(request):
    return [ToolCall("1", "ask_in_passing")] if len(request.messages) == 1 else "Done."


class Cast:
    """A pool whose children do what the first word of their prompt says. It keeps every run."""

    def __init__(self, system, *, background, grace=0.005):
        self.system, self.background = system, background
        self.runs, self.ids, self.parked = [], {}, 0
        self.on_unpark = lambda: None
        self.release, self.began = asyncio.Event(), asyncio.Event()
        self.subagents = Subagents(
            system,
            types=[AgentType("worker", "Works.")],
            spawn=self._spawn,
            background=background,
            max_live=SLOTS,
            max_identical_spawns=1,
            cancel_grace=grace,
            drain_grace=grace,
            on_child_park=self._park,
            on_child_unpark=self._unpark,
        )

    def start(self, function, bus=None):
        return self.keep(Run.start(function, system=self.system, bus=bus))

    def keep(self, run):
        self.runs.append(run)
        return run

    async def call(self, *calls):
        return await self.subagents.execute_tool_calls(calls)

    async def settle(self):
        self.release.set()
        for run in self.runs:
            await run.result
            await run.drained

    def _park(self, **_):
        self.parked += 1

    def _unpark(self, **_):
        self.parked -= 1
        self.on_unpark()

    def _spawn(self, spec):
        self.ids[spec.prompt] = spec.agent_id

        async def child(run):
            self.began.set()
            if spec.prompt.startswith("ask"):
                return (await run.ask_parent("Which one?")).action
            if spec.prompt.startswith("hold"):
                await self.release.wait()
            while spec.prompt.startswith("stubborn") and not self.release.is_set():
                with contextlib.suppress(asyncio.CancelledError):
                    await self.release.wait()
            return f"did {spec.prompt}"

        async def later():
            return Child(self.start(child))

        if spec.prompt == "hasty":
            return Child(self.keep(AgentLoop([Scripted(_hasty)], provider=Tools(ask_in_passing)).run("Go.")))
        return later() if spec.prompt.endswith("later") else Child(self.start(child))


async def first_of(*awaitables):
    async def wait(awaitable):
        await awaitable

    tasks = [asyncio.create_task(wait(each)) for each in awaitables]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for each in tasks:
        each.cancel()


async def answered_question(cast):
    async def parent():
        await cast.call(task("ask"), task("quick"), task("quick"))
        asker = cast.ids.get("ask", "nobody")
        await cast.call(control("task_answer", asker, answer="This."), control("task_wait", asker))

    await cast.start(parent).result


async def ignored_question(cast):
    async def model(request):
        return [task("ask later")] if len(request.messages) == 1 else "Not now."

    loop = AgentLoop([Scripted(model)], provider=cast.subagents, bus=CompletionBus(cast.system))
    await cast.keep(loop.run("Go.")).result


async def withdrawn_question(cast):
    async def parent():
        await cast.call(task("hasty"))
        await cast.call(control("task_wait", cast.ids.get("hasty", "nobody")))

    await cast.start(parent).result


async def cancelled_parent(cast):
    async def parent():
        await cast.call(task("stubborn"))

    run = cast.start(parent)
    await first_of(cast.began.wait(), run.result)
    run.cancel()
    await run.drained


async def abandoned_calls(cast):
    """The caller gives up just as a question, and then an answer, is on its way to it."""

    async def abandon(*calls):
        caller = asyncio.create_task(cast.call(*calls))
        cast.on_unpark = caller.cancel
        await asyncio.wait([caller])

    async def asking():
        await abandon(task("ask"))

    async def answering():
        await cast.call(task("hold"))
        releaser = asyncio.create_task(release_once_parked())
        await abandon(control("task_wait", cast.ids.get("hold", "nobody")))
        releaser.cancel()

    async def release_once_parked():
        while not cast.parked:
            await asyncio.sleep(0)
        cast.release.set()

    await cast.start(answering, CompletionBus(cast.system)).result
    await cast.start(asking).result


async def used_bus(cast):
    async def model(request):
        return "Fine."

    bus = CompletionBus(cast.system)
    with contextlib.suppress(SystemFailure):
        await bus.open("job", "work")
        await bus.push(Deliverable("news", "Hello."))
        run = cast.keep(AgentLoop([Scripted(model)], bus=bus).run("Go."))
        await asyncio.sleep(0)  # its first step asks the bus to drain
        run.cancel()
        await run.drained
        await bus.operations()
        await bus.clear()


async def inspected_pool(cast):
    async def parent():
        await cast.call(task("hold"))

    run = cast.start(parent)
    await first_of(cast.began.wait(), run.result)
    for request in (
        cast.subagents.live_agents,
        cast.subagents.pending_questions,
        cast.subagents.cancel_children,
    ):
        with contextlib.suppress(SystemFailure):
            await request()
    await run.result


async def interrupted_host(cast):
    """The person is asked for leave, speaks while a call is parked, and stops the child. Another queues."""
    began = asyncio.Event()

    async def deploy() -> str:
        """Deploy."""
        began.set()
        await cast.release.wait()
        return "deployed"

    async def model(request):
        if request.messages[-1].content == "Go.":
            jobs = ("Deploy.", "Rest.")
            return [ToolCall(job, "agent", json.dumps({"description": "job", "prompt": job})) for job in jobs]
        return [ToolCall("1", "deploy")] if request.messages[-1].content == "Deploy." else "Done."

    options = {"workspace": False, "catalog": Catalog(), "system": cast.system, "tools": Tools(deploy)}
    host = Host(Scripted(model), on_permission=lambda _: "once", max_live=1, **options)
    async with host, host.conversation() as chat:
        run = cast.keep(chat.run("Go."))
        await first_of(began.wait(), run.result)
        cast.keep(chat.send("Leave it."))
        chat.stop("general-purpose-1")
        await cast.settle()


# Each with whether its pool delegates in the background.
STORIES = [
    (answered_question, False),
    (ignored_question, True),
    (withdrawn_question, False),
    (cancelled_parent, False),
    (abandoned_calls, True),
    (used_bus, False),
    (inspected_pool, False),
    (interrupted_host, False),
]
