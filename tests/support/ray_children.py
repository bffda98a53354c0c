"""Children that run the same here and on a Ray worker, and a parent that drives them.

A child's prompt is JSON that names one of the functions below and its arguments. A test holds a child
back, or learns what it did, through files: they are all that two processes share.
"""

import asyncio
import itertools
import json
import os
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from retinue import (
    AgentLoop,
    AgentType,
    Child,
    Host,
    Run,
    Session,
    Subagents,
    Tools,
    Workspace,
    ask_parent,
    current_run,
)
from retinue.protocol import Reply, Spent, Subagent, Token, ToolCall
from retinue.stores import PostgresStore
from retinue.system.handle import core_of
from retinue.testing import Scripted

PRICE = Spent(input_tokens=7, output_tokens=3, cost=0.1)
_call_numbers = itertools.count()
_hosts = {}


@dataclass
class Verdict:
    score: int


TYPES = [
    AgentType("worker", "Works.", extras={"colour": "blue"}),
    AgentType("judge", "Scores.", output=Verdict),
    AgentType("rare", "Needs a resource that few nodes have."),
]


def call(tool, **arguments):
    kebab = {key.replace("_", "-"): value for key, value in arguments.items()}
    return ToolCall(f"call-{next(_call_numbers)}", tool, json.dumps(kebab))


def task(child, kind="worker", /, **arguments):
    prompt = json.dumps([child.__name__, arguments], default=str)
    return call("task", agent_type=kind, prompt=prompt, label=child.__name__)


def note(path, text="x"):
    with open(path, "a") as file:
        file.write(f"{text}\n")


def lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


async def noted(path, count=1):
    while len(found := lines(path)) < count:
        await asyncio.sleep(0.005)
    return found


async def ended(pid):
    while psutil.pid_exists(int(pid)):
        await asyncio.sleep(0.02)


class Builder:
    """`get_system` is called where the child is built."""

    def __init__(self, get_system, resumes=False):
        self.get_system, self.resumes = get_system, resumes

    def __call__(self, spec):
        name, arguments = json.loads(spec.prompt)
        made = globals()[name](Place(spec, self), **arguments)
        return Child(made, f"{spec.agent_id}.jsonl") if isinstance(made, Run) else made


@dataclass
class Place:
    spec: object
    build: Builder


def loop_of(script, *tools, **options):
    return AgentLoop([Scripted(script)], provider=Tools(*tools), **options).run("Go.")


def using(tool, **arguments):
    """Calls the tool, and answers with what it said."""

    async def script(request):
        last = request.messages[-1]
        if last.role == "tool":
            return Reply(last.content, spent=PRICE)
        return Reply("Working on it.", (call(tool.__name__, **arguments),), PRICE)

    return loop_of(script, tool)


# Children


def says(place, text, after=None, started=None):
    async def script(request):
        if started:
            note(started, os.getpid())
        if after:
            await noted(after)
        return Reply(text, spent=PRICE)

    return loop_of(script)


def describes_itself(place):
    async def body(run):
        spec = place.spec
        return json.dumps([spec.agent_id, run.agent_id, run.agent_type, spec.label, spec.type.extras])

    return Run.start(body)


def locates_itself(place, number):
    import ray

    return says(place, json.dumps([number, ray.util.get_node_ip_address(), os.getpid()]))


def streams(place, count):
    class Streaming:
        name = "streaming"

        async def complete(self, request, on_text):
            for number in range(count):
                on_text(f"{number} ")
                if number % 500 == 0:
                    await asyncio.sleep(0)
            return Reply("streamed", spent=PRICE)

    return AgentLoop([Streaming()]).run("Go.")


def streams_then_waits(place, after):
    async def body(run):
        run.emit(Token("so far \udcff"))
        await noted(after)

    return Run.start(body)


def fails(place):
    async def script(request):
        raise ValueError("the model broke")

    return loop_of(script)


def raises_in_build(place):
    raise LookupError("no such checkout")


def returns_no_child(place):
    return "a string"


async def builds_slowly(place, log):
    note(log, "building")
    try:
        await asyncio.Future()
    finally:
        note(log, "cancelled")


def asks(place):
    return using(ask_parent, question="Which branch?")


def asks_twice(place):
    async def ask_in_passing() -> str:
        """Asks, and does not wait."""
        current_run().ask_parent("First?")
        await asyncio.sleep(0)
        return "Asked."

    async def script(request):
        results = [each.content for each in request.messages if each.role == "tool"]
        turns = [call("ask_in_passing")], [call("ask_parent", question="Second?")]
        return results[-1] if results[1:] else turns[len(results)]

    return AgentLoop([Scripted(script)], provider=Tools(ask_in_passing, ask_parent)).run("Go.")


def asks_with_schema(place, log):
    async def body(run):
        schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
        outcomes = [
            run.ask_parent(" "),
            run.ask_parent("?", {"type": object}),
            run.ask_parent("How many?", schema),
        ]
        for outcome in outcomes:
            outcome.add_done_callback(lambda done: note(log, done.get().action))
        return json.dumps((await outcomes[-1]).content)

    return Run.start(body)


def asks_and_hangs(place, log):
    async def body(run):
        note(log, os.getpid())
        await run.ask_parent("Anyone there?")

    return Run.start(body)


def runs_a_command(place, log, command):
    async def script(request):
        if request.messages[-1].role == "tool":
            return request.messages[-1].content
        note(log, os.getpid())
        return [call("bash", command=command)]

    return AgentLoop([Scripted(script)], provider=Workspace(Path(log).parent, sandbox=False)).run("Go.")


def scores(place):
    async def script(request):
        corrected = "not accepted" in request.messages[-1].content
        return '{"score": 4}' if corrected and "score" in request.messages[0].content else "Quite good."

    return loop_of(script)


def waits_in_tool(place, log, after=None):
    async def wait() -> str:
        """Waits."""
        note(log, os.getpid())
        try:
            await (noted(after) if after else asyncio.Future())
        except asyncio.CancelledError:
            note(log, "cancelled")
            raise
        return "waited"

    return using(wait)


def leaves_work_behind(place, log, after):
    """Its tool passes its deadline on a thread, so the answer comes before the drain."""

    def write() -> str:
        """Writes."""
        while not lines(after):
            time.sleep(0.005)
        note(log, "written")
        return ""

    async def script(request):
        return "answered" if request.messages[-1].role == "tool" else [call("write")]

    return loop_of(script, write, tool_timeout=0.05)


def ignores_stops(place, log, after):
    async def body():
        note(log, "started")
        while not lines(after):
            try:
                await noted(after)
            except asyncio.CancelledError:
                note(log, "ignored")
        return "late"

    return Run.start(body)


def spends(place, log, rounds=50, **options):
    """Notes when each request starts and ends."""
    numbers = itertools.count(1)

    async def idle(number: int) -> str:
        """Does nothing."""
        return ""

    async def script(request):
        note(log, "start")
        await asyncio.sleep(0.002)  # room for another request to overlap, if one could
        note(log, "end")
        number = next(numbers)
        return Reply("spent", (call("idle", number=number),) if number < rounds else (), PRICE)

    return loop_of(script, idle, **options)


def watches_the_cap(place, started):
    async def body(run):
        note(started)
        while not run.exhausted:
            await asyncio.sleep(0.005)
        return run.exhausted

    return Run.start(body)


def delegates(place, calls, log=os.devnull, spawn=None):
    subagents = Subagents(place.build.get_system(), types=TYPES, spawn=spawn or place.build)

    async def script(request):
        note(log, "start")
        if answers := [message.content for message in request.messages if message.role == "tool"]:
            return Reply("+".join(answers), spent=PRICE)
        return Reply("", tuple(ToolCall(f"g{n}", "task", each) for n, each in enumerate(calls)), PRICE)

    return AgentLoop([Scripted(script)], provider=subagents).run("Go.")


def makes_calls(place, root, calls):
    """One in each round, in a workspace. It answers with their results."""

    async def script(request):
        results = [message.content for message in request.messages if message.role == "tool"]
        if len(results) == len(calls):
            return json.dumps(results)
        return [call(calls[len(results)][0], **calls[len(results)][1])]

    return AgentLoop([Scripted(script)], provider=Workspace(root)).run("Go.")


async def delegates_through_a_pool(place, calls):
    from retinue.integrations.ray import RayPool

    pool = await RayPool(place.build, workers=1).__aenter__()
    run = delegates(place, calls, spawn=pool.spawn)
    run.drained.add_done_callback(lambda _: threading.Thread(target=pool.__exit__).start())
    return Child(run)


def tries_again(place):
    async def script(request):
        return "second try" if "Try again." in request.messages[-1].content else "first try"

    return loop_of(script)


def keeps_a_session(place, folder, steps, stored=True, dsn=None):
    """Each step is a call that notes its process in a file, and returns once `NAME.go` is there.

    One whose name starts with `read` is safe to repeat, and `read-crash` ends the worker.
    """
    folder = Path(folder)
    note(folder / "builds")

    async def step(name):
        note(folder / name, os.getpid())
        if name == "read-crash":
            os.kill(os.getpid(), signal.SIGKILL)
        await noted(folder / f"{name}.go")
        return f"{name} done"

    async def write(name: str) -> str:
        """Has an effect."""
        return await step(name)

    async def read(name: str) -> str:
        """Has none."""
        return await step(name)

    async def script(request):
        results = [message.content for message in request.messages if message.role == "tool"]
        if len(results) == len(steps):
            return Reply(json.dumps(results), spent=PRICE)
        name = steps[len(results)]
        arguments = {"question": "Which branch?"} if name == "ask_parent" else {"name": name}
        return Reply("", (ToolCall(name, name.partition("-")[0], json.dumps(arguments)),), PRICE)

    async def in_postgres():
        host = _hosts[dsn] = _hosts.get(dsn) or Host(
            Scripted(script),
            system=place.build.get_system(),
            store=PostgresStore(dsn, lease=8),
            workspace=False,
            tools=Tools(write),
            allow=["write"],
        )
        async with host.conversation(id=place.spec.agent_id, keep_running=True) as chat:
            return Child(chat.resume() if place.build.resumes else chat.run("Go."))

    if dsn:
        return in_postgres()
    session = Session(folder / "child.jsonl" if stored else None)
    tools = Tools(read, write, ask_parent, safe_to_repeat=["read", "ask_parent"])
    loop = AgentLoop([Scripted(script)], provider=tools, session=session)
    run = loop.resume() if place.build.resumes else loop.run("Go.")
    run.drained.add_done_callback(lambda _: session.close())
    return Child(run, session.path or "")


def repeats_steering(place):
    async def script(request):
        while len(request.messages) == 1 and not core_of(current_run()).transcript.history.inbox:
            await asyncio.sleep(0.005)
        return request.messages[-1].content

    return loop_of(script)


class Parent:
    """A run that does nothing by itself: the test makes its calls. Use it with `async with`."""

    def __init__(self, system, spawn, *, budget=None, max_requests=None, session=None, hooks=None, **options):
        self.subagents = Subagents(system, types=TYPES, spawn=spawn, **options)
        self.events = []

        async def idle() -> str:
            """Waits."""
            await asyncio.Future()

        async def script(request):
            return [call("idle")]

        limits = {"budget": budget, "max_requests": max_requests, "session": session, "hooks": hooks}
        self.run = AgentLoop([Scripted(script)], provider=Tools(idle), system=system, **limits).run("Go.")
        self._unread = self.run.events()

    async def __aenter__(self):
        await self.sees(lambda event: event.type == "tool-started")
        return self

    async def __aexit__(self, *_):
        self.run.cancel()
        await self.run.drained

    def calls(self, *calls):
        return asyncio.ensure_future(self.subagents.execute_tool_calls(calls, run=self.run))

    async def sees(self, wanted):
        """Reads on to the next event that is `wanted`."""
        async for event in self._unread:
            self.events.append(event)
            if wanted(event):
                return event
        raise AssertionError("the run ended without such an event")

    async def sees_state(self, state):
        return await self.sees(lambda event: event.type == "agent" and event.state == state)

    def child_events(self):
        return [event.inner for event in self.events if isinstance(event, Subagent)]
