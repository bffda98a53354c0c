"""Tool calls, scripted parents and children that wait to be released, for the tests of delegation."""

import asyncio
import contextlib
import inspect
import itertools
import json
from collections import defaultdict

import pytest

import retinue.testing
from retinue import AgentLoop, AgentType, Child, Run, Subagents, System
from retinue.protocol import Subagent, ToolCall
from retinue.testing import Scripted

# `make test` runs the first, and `make test-sweeps` the others.
SEEDS = (0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in (1, 2)))
TYPES = (AgentType("worker", "Does a job."), AgentType("reviewer", "Reviews a diff."))
_call_numbers = itertools.count(1)


# Where a test runs. It is `async def test(system, ...)`; its other parameters are pytest's as usual.


def everywhere(test):
    """Run on the actors' real threads, and in the simulator with each seed."""
    return _run_in(test, ["threads", *SEEDS])


def virtual_time(test):
    """Run in the simulator only, where a sleep is free and ends once nothing else can happen before it."""
    return _run_in(test, SEEDS)


def on_threads(test):
    """Run on real threads only, for tests with sockets or threads of their own."""
    return _run_in(test, ["threads"])


def _run_in(test, worlds):
    async def threaded(arguments):
        async with System(shutdown_grace=1) as system:
            await test(system, **arguments)

    def run(*, world, **arguments):
        if world == "threads":
            asyncio.run(threaded(arguments))
        else:
            retinue.testing.simulate(lambda system: test(system, **arguments), seed=world)

    names = [*list(inspect.signature(test).parameters)[1:], "world"]
    run.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    )
    run.__name__, run.__doc__, run.__module__ = test.__name__, test.__doc__, test.__module__
    run.pytestmark = list(getattr(test, "pytestmark", ()))
    return pytest.mark.parametrize("world", worlds)(run)


def now():
    return asyncio.get_running_loop().time()


async def until(condition):
    """Wait for a condition, sync or async, that no event announces."""
    for _ in range(5000):
        if await value if inspect.isawaitable(value := condition()) else value:
            return
        await asyncio.sleep(0.001)
    raise AssertionError("the condition never came true")


async def forever(*_):
    await asyncio.Event().wait()


async def ignoring_cancels(event):
    while not event.is_set():
        with contextlib.suppress(asyncio.CancelledError):
            await event.wait()


# Tool calls


def call(name, /, id=None, **arguments):
    """Underscores in the keys become hyphens."""
    keys = {key.replace("_", "-"): value for key, value in arguments.items()}
    return ToolCall(id or f"call-{next(_call_numbers)}", name, json.dumps(keys))


def task(prompt="job", agent_type="worker", **more):
    return call("task", agent_type=agent_type, prompt=prompt, **more)


def wait(agent_id, **more):
    return call("task_wait", agent_id=agent_id, **more)


def answer(agent_id, text=None, **more):
    return call("task_answer", agent_id=agent_id, **({} if text is None else {"answer": text}), **more)


async def one(provider, tool_call, **options):
    [result] = await provider.execute_tool_calls([tool_call], **options)
    return result


def begin(provider, *calls, **options):
    """Start a batch without waiting for it."""
    return asyncio.ensure_future(provider.execute_tool_calls(list(calls), **options))


# Parents


class Model(Scripted):
    """Takes its turns in order, then says "done".

    A turn is text, a call, a list of calls, a `Reply`, an exception to raise, or a function of the
    request, sync or async, that gives one of those.
    """

    def __init__(self, *turns, name="scripted"):
        super().__init__(self._next_turn, name=name)
        self.turns, self.requests = list(turns), []

    async def _next_turn(self, request):
        self.requests.append(request)
        turn = self.turns.pop(0) if self.turns else "done"
        if callable(turn):
            turn = await value if inspect.isawaitable(value := turn(request)) else value
        if isinstance(turn, BaseException):
            raise turn
        return [turn] if isinstance(turn, ToolCall) else turn

    def seen(self, role):
        """The messages of that role in the latest request."""
        return [message for message in self.requests[-1].messages if message.role == role]


def start(provider, *turns, prompt="go", **options):
    """A run of an `AgentLoop` whose model takes these turns."""
    return AgentLoop([Model(*turns)], provider=provider, **options).run(prompt)


def idle_run(system, **options):
    """A run that lasts until it is cancelled, to pass as `run=` to batches that the test sends itself."""
    return Run.start(forever, system=system, **options)


async def events_of(run):
    return [event async for event in run.events()]


def of_type(events, kind):
    return [event for event in events if event.type == kind]


def unwrapped(event):
    while isinstance(event, Subagent):
        event = event.inner
    return event


def records(path, kind=None):
    """A transcript's lines, or the payloads of those of one type."""
    lines = [json.loads(line) for line in path.read_bytes().splitlines()]
    return lines if kind is None else [line["payload"] for line in lines if line["type"] == kind]


# Children


class Held:
    """A child that works until the test releases it."""

    def __init__(self):
        self.spec = self.run = None
        self.stubborn = False  # it goes on working when it is cancelled
        self.started, self.cancelled, self._released = asyncio.Event(), asyncio.Event(), asyncio.Event()

    def release(self, outcome=None):
        """End with this text, `RunResult` or exception; by default, "answer to PROMPT"."""
        self._outcome = outcome
        self._released.set()

    async def work(self):
        self.started.set()
        while not self._released.is_set():
            try:
                await self._released.wait()
            except asyncio.CancelledError:
                self.cancelled.set()
                if not self.stubborn:
                    raise
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return f"answer to {self.spec.prompt}" if self._outcome is None else self._outcome


class Children:
    """A `spawn` of `Held` children. `children[prompt]` exists before it is spawned, so it can be set up."""

    def __init__(self):
        self.specs = []
        self._by_prompt = defaultdict(Held)

    def __getitem__(self, prompt):
        return self._by_prompt[prompt]

    def __call__(self, spec):
        self.specs.append(spec)
        child = self[spec.prompt]
        child.spec, child.run = spec, Run.start(child.work)
        return Child(child.run)

    async def started(self, *prompts):
        for prompt in prompts:
            await self[prompt].started.wait()

    def release(self, *prompts):
        for prompt in prompts:
            self[prompt].release()


def echo(spec):
    """A `spawn` whose children say "answer to PROMPT" at once."""
    return Child(start(None, f"answer to {spec.prompt}", prompt=spec.prompt))


def subagents(system, spawn=echo, **options):
    """With the types `worker` and `reviewer`, unless given others."""
    return Subagents(system, **{"types": TYPES, "spawn": spawn, **options})


def held(system, **options):
    """A `Subagents`, and its `Children`."""
    children = Children()
    return subagents(system, children, **options), children
