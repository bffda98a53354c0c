"""A scenario for each seed: a shape, a few faults, and agents that improvise."""

import asyncio
import contextlib
import functools
import random
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from retinue.agent_loop.loop import AgentLoop
from retinue.catalog import Catalog
from retinue.delegation.subagents import Child, SpawnSpec, Subagents
from retinue.hosting.conversations.held import Held
from retinue.hosting.host import Host
from retinue.protocol import Deliverable, ToolCall, ToolResult, ToolSpec
from retinue.protocol.records import SubagentHalted
from retinue.runs.budget import Budget
from retinue.runs.bus import CompletionBus
from retinue.runs.run import Run
from retinue.stores.base import TranscriptError
from retinue.system.handle import core_of
from retinue.system.port import SystemFailure
from retinue.system.system import System
from retinue.testing.scenarios.improviser import GRACE, Improviser
from retinue.testing.scenarios.stage import CountingSession
from retinue.testing.simulator.loop import any_moment, note, report
from retinue.testing.simulator.sabotage import HANDLER_FAULTS, Harm, Sabotage
from retinue.testing.simulator.simulation import Simulation
from retinue.testing.simulator.world import VirtualWorld
from retinue.tools.approvals import PermissionRequest

# Each is switched on or off for a whole scenario, so that some scenarios have none and some many.
FAULTS = {
    "cancel": 0.45,
    "spawn fails": 0.15,
    "spawn stalls": 0.25,
    "will not stop": 0.25,
    "never drains": 0.25,
    "transcript refuses": 0.1,
    "hook raises": 0.15,
    "misuse": 0.2,
    "model fails": 0.1,
    "batch abandoned": 0.15,
    "budget runs out": 0.1,
    "shutdown": 0.04,
    "handler raises": 0.15,
    "thread dies": 0.06,
    "small window": 0.3,
    "summary fails": 0.4,
}
_MAX_STEPS = 200_000
_built_in_agents = functools.cache(Catalog)


def generated(seed: int) -> Simulation[None]:
    """Gives the scenario of this seed under the ordering of this seed, ready to `run`."""
    choose = random.Random(f"scenario {seed}")
    faults = [fault for fault, chance in FAULTS.items() if choose.random() < chance]
    harms: list[Harm] = []
    if "handler raises" in faults:
        harms += choose.choices(HANDLER_FAULTS, k=choose.choice((1, 1, 2)))
    if "thread dies" in faults:
        harms.insert(choose.randint(0, len(harms)), "dies")
    sabotage = Sabotage(random.Random(f"sabotage {seed}"), harms) if harms else None
    kind = AgentScenario if choose.random() < 0.2 else TaskScenario

    async def scenario(system: System) -> None:
        note(f"the {kind.dialect} dialect; faults: {', '.join(faults) or 'none'}")
        await kind(system, choose, faults).play()

    latency = choose.choice((0, 0, 1, GRACE))
    return Simulation(scenario, VirtualWorld(seed, max_steps=_MAX_STEPS), latency, sabotage)


class GeneratedScenario(Improviser):
    async def play(self) -> None:
        self._meddlers: list[asyncio.Task[None]] = []
        self._is_finishing = False
        if self.happens("shutdown", 1):
            self._meddle("the system is left", self.system.__aexit__)
        await self._converse()
        for meddler in self._meddlers:  # a slow spawn may add to them meanwhile
            await meddler
        self._is_finishing = True
        await self.finish()

    async def _converse(self) -> None:
        raise NotImplementedError

    async def _successive_runs(self, start: Callable[[str], Run]) -> None:
        for _ in range(self.choose.choice((1, 1, 2, 3))):
            run = start(f"[request {self.number()}]")
            if self.happens("cancel", 0.6):
                self._meddle(f"{run.id} is cancelled", run.cancel)
            if self.choose.random() < 0.1:
                self._meddle(f"{run.id} is steered", functools.partial(run.steer, "one more thing"))
            await (run.result if self.choose.random() < 0.6 else run.drained)

    def _meddle(self, what: str, action: Callable[[], object]) -> None:
        """Does something from outside, at any step."""

        async def meddle() -> None:
            if self.choose.random() < 0.25:
                await asyncio.sleep(self.choose.choice((1, GRACE / 2, GRACE)))
            await any_moment(what)
            if isinstance(done := action(), Awaitable):
                with contextlib.suppress(SystemFailure, TranscriptError):  # a bus stores what it is given
                    await done

        if not self._is_finishing:  # it could act after the last checks have cleared up
            self._meddlers.append(asyncio.create_task(meddle()))

    def _budget(self) -> Budget | None:
        if not self.happens("budget runs out", 0.6):
            return None
        return self.choose.choice(
            (Budget(max_total_tokens=self.choose.randint(1, 6)), Budget(max_seconds=GRACE))
        )


class TaskScenario(GeneratedScenario):
    """`Subagents` and `AgentLoop`, put together as an application would."""

    dialect = "task"

    async def _converse(self) -> None:
        choose = self.choose
        self._background = choose.random() < 0.55
        self._shared = self._new_subagents() if choose.random() < 0.6 else None
        loops = [self._new_loop() for _ in range(choose.choice((1, 1, 1, 1, 2)))]
        await asyncio.gather(*(self._successive_runs(loop.run) for loop in loops))

    def _new_subagents(self) -> Subagents:
        choose = self.choose
        subagents = self.subagents(
            self._spawn,
            self._after_hook,
            inner=self,
            background=self._background and choose.random() < 0.9,
            max_live=choose.choice((1, 2, 3, 4, 4)),
            max_identical_spawns=choose.choice((1, 3, 3)),
            identical_spawn_scope=choose.choice(("run", "composer")),
        )
        if self.happens("cancel", 0.3):
            self._meddle("cancel_children is called", subagents.cancel_children)
        if choose.random() < 0.1:
            self._meddle(
                "a snapshot is taken", choose.choice((subagents.live_agents, subagents.pending_questions))
            )
        return subagents

    def _new_loop(self) -> AgentLoop:
        choose = self.choose
        bus = None
        if self._background and choose.random() < 0.9:
            bus = CompletionBus(self.system, max_outstanding=choose.choice((1, 16, 16)))
            if choose.random() < 0.1:
                news = functools.partial(bus.push, Deliverable("news", "Something happened."))
                self._meddle("the host uses a bus", choose.choice((news, bus.operations)))
        session = CountingSession(lambda: self.happens("transcript refuses", 0.1))
        subagents = self._shared or self._new_subagents()
        return self.loop(
            self.script,
            session,
            provider=Impatient(subagents, self.choose) if self.happens("batch abandoned", 0.8) else subagents,
            bus=bus,
            budget=self._budget(),
            tool_timeout=GRACE / 2 if self.happens("never drains", 0.7) else None,
            **({"concurrent_tools": ()} if choose.random() < 0.1 else {}),
        )

    def _spawn(self, spec: SpawnSpec) -> Any:
        stalls = self.happens("spawn stalls", 0.6)
        return self._spawn_slowly(spec, stalls) if stalls or self.choose.random() < 0.2 else self._build(spec)

    async def _spawn_slowly(self, spec: SpawnSpec, stalls: bool) -> Any:
        if stalls:
            await (self.resist() if self.choose.random() < 0.5 else asyncio.sleep(GRACE))
        await any_moment(f"the spawn of {spec.agent_id} goes on")
        child = self._build(spec)
        if stalls:
            await any_moment(f"the spawn of {spec.agent_id} returns")
        return child

    def _build(self, spec: SpawnSpec) -> Any:
        if self.happens("spawn fails", 0.25):
            raise RuntimeError("on purpose")
        if self.choose.random() < 0.25 or self.happens("will not stop", 0.5):
            run = Run.start(self.foreign, system=self.system)
        else:
            run = self._new_loop().run(spec.prompt)
        if self.happens("cancel", 0.1):
            self._meddle(f"{spec.agent_id} is cancelled", run.cancel)
        return "not a child" if self.happens("spawn fails", 0.15) else Child(run)

    def _after_hook(self) -> Awaitable[None] | None:
        if self.happens("hook raises", 0.4):
            raise RuntimeError("on purpose")
        return self._slow_hook() if self.happens("hook raises", 0.5) else None

    async def _slow_hook(self) -> None:
        await any_moment("an async hook raises")
        raise RuntimeError("on purpose")


class Impatient:
    """A provider that may give up on a batch at any step, while the run goes on."""

    def __init__(self, inner: Subagents, choose: random.Random) -> None:
        self._inner, self._choose = inner, choose

    async def tools_for_llm(self) -> list[ToolSpec]:
        return await self._inner.tools_for_llm()

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        if self._choose.random() < 0.4:
            return await self._inner.execute_tool_calls(calls)

        async def give_up() -> None:
            await any_moment(f"the batch of {calls[0].id} is given up")
            patience.reschedule(0)

        giving_up = asyncio.create_task(give_up())
        try:
            async with asyncio.timeout(None) as patience:
                return await self._inner.execute_tool_calls(calls)
        except TimeoutError:
            return [ToolResult(call.id, "Given up.", True) for call in calls]
        finally:
            giving_up.cancel()


class AgentScenario(GeneratedScenario):
    """A `Host`, whose agents are also continued with `send_message` and stopped with `task_stop`."""

    dialect = "agent"

    async def _converse(self) -> None:
        host = Host(
            self.model(self.script),
            workspace=False,
            catalog=_built_in_agents(),
            system=self.system,
            tools=self,
            allow=self.choose.choice((("ask", "work"), ("ask",))),
            on_permission=self._approve,
            budget=self._budget(),
            child_budget=self._budget(),
            max_live=self.choose.choice((1, 1, 2, 20)),
            max_requests=self.choose.choice((None, None, 1, 2)),
        )
        async with host, host.conversation(session=CountingSession()) as chat:
            self._meddle_as_the_person(core_of(chat).borrow())
            await self._successive_runs(chat.run)
            await self.drain()
        self._check_messages()

    async def _approve(self, request: PermissionRequest) -> str:
        await self.pause(f"the person is asked about {request.call_id}")
        return self.choose.choice(("once", "once", "always", "deny"))

    def _meddle_as_the_person(self, conversation: Held) -> None:
        def send() -> None:
            if run := conversation.live:
                run.post("a word from the person", urgent=True)

        if self.choose.random() < 0.3:
            self._meddle("the person sends a message", send)
        if self.happens("cancel", 0.5):
            self._meddle(
                "the person stops an agent",
                lambda: conversation.intake.deliver(SubagentHalted(agent_id="general-purpose-1")),
            )

    def _check_messages(self) -> None:
        """Checks that an accepted message is read once, unless its recipient came to a bad end."""
        messages = self.messages
        ends = [(child.agent_id, child.end) for child in self.facts.children.values()]
        for result in messages:
            if result.tool_call_id in self.sent:
                recipient, text = self.sent[result.tool_call_id]
                reads = sum(text in message.content for message in messages)
                ended_well = all(end and not end.verdict.is_error for name, end in ends if name == recipient)
                if reads > 1 or (reads == 0 and ended_well and not result.is_error):
                    report("agent.send", f"{text} was read {reads} times")
