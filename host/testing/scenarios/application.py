"""The application that crashes and fleets are tried on. Its model, tools and person work through a `Plan`."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from retinue.hosting.host import Host
from retinue.protocol import Message, Reply, Request, RunResult, ToolCall, ToolResult, ToolSpec
from retinue.protocol.records import MessageAdded
from retinue.runs.hooks import Hooks
from retinue.runs.run import Run
from retinue.stores.base import EVENTS, Store
from retinue.system.future import Promise
from retinue.system.handle import core_of
from retinue.system.system import System
from retinue.testing.scenarios.jobs import EFFECTS, MARK, Plan, Reading, step_of
from retinue.testing.scenarios.parts import Narrow, pause, this_run
from retinue.testing.scenarios.shown import check_request
from retinue.testing.scenarios.stage import ONE_TOKEN, WORKER
from retinue.testing.scenarios.witness import Witness
from retinue.testing.scripted import Scripted
from retinue.testing.simulator.loop import note
from retinue.testing.simulator.world import VirtualWorld
from retinue.tools.approvals import PermissionRequest
from retinue.transcript.reading import payload_of, read_log

_TOOLS = [
    *(ToolSpec(name, "Has an effect.", {}) for name in EFFECTS),
    *(ToolSpec(name, "Has none.", {}, safe_to_repeat=True) for name in ("look", "hold")),
]


class Application:
    """The users' side, which outlasts every process. Reading its `store` never fails."""

    store: Store
    _room: int | None = None  # of a small window

    def __init__(self, seed: int, name: str) -> None:
        self.world, self.choose = VirtualWorld(seed, max_steps=300_000), random.Random(f"{name} {seed}")
        self.plan = Plan(self.choose)
        self.witness = Witness(self.plan)
        self._noted: dict[str, Promise[None]] = defaultdict(lambda: Promise(None))

    def _host(self, system: System, store: Store, **options: Any) -> Host:
        plan, is_told = self.plan, self.choose.random() < 0.5
        note(f"a process starts, in the style {plan.style!r}")
        return Host(
            Narrow(self._reply, self._summarise, self._room, is_told)
            if self._room
            else Scripted(self._reply),
            system=system,
            store=store,
            workspace=False,
            agents=[WORKER],
            dialect="agent" if plan.style == "agent" else "task",
            background=plan.style == "background task",
            max_live=plan.max_live,
            tools=self,
            allow=("effect", "look", "hold"),
            on_permission=self._approve,
            hooks=Hooks(child_ended=self._mark) if plan.is_hooked else None,
            **options,
        )

    def recorded(self, conversation: str, log: str = "") -> list[Message]:
        """Gives the messages as they entered, whatever has been shortened since."""
        payloads = map(payload_of, read_log(self.store, conversation, log, log))
        return [each.message for each in payloads if isinstance(each, MessageAdded)]

    def events(self, conversation: str) -> list[dict[str, Any]]:
        return [msgspec.json.decode(line)["payload"] for line in self.store.read(conversation, EVENTS)]

    def billed(self, conversation: str, run_id: str | None = None) -> int:
        """Adds up the tokens in the stored ends of that run, or of all."""
        ends = (each for each in self.events(conversation) if each["type"] == "run-ended")
        ends = (each for each in ends if run_id in (None, each["run-id"]))
        return sum((each["spent"] or {}).get("output-tokens", 0) for each in ends)

    async def _pause(self, name: str) -> None:
        await pause(self.choose, name, (1, 1, 2))

    def _padding(self) -> str:
        return " word" * self.choose.choice((0, 100, 200, 400)) if self._room else ""

    # As a model

    async def _reply(self, request: Request) -> Reply:
        run, messages = this_run(), request.messages
        transcript = core_of(run).transcript
        if self._room and (writer := transcript.writer):
            # The model remembers what has left a small window, so its right answer stays the same.
            messages = tuple(self.recorded(writer.conversation, transcript.log))
            check_request(request.messages, messages, writer.blob)
        reading = Reading(self.plan, messages)
        move = self._move(run, reading)
        for step in reading.job.steps:
            if step.kind == "note" and step.name in reading.results:
                self._noted[f"{step.name}_read"].resolve(None)
        await self._pause(f"the model of {reading.job.name} replies")
        text, calls = (move, []) if isinstance(move, str) else ("", move)
        if not core_of(run).cancel_scope.suspension:  # or it was in flight then, and is made again
            text += f" {self.witness.replied(reading.job, self.world.time, self._may_be_lost(run))}"
        note(f"{reading.job.name} says {text} {' '.join(f'{call.name}:{call.id}' for call in calls)}")
        return Reply(text + self._padding(), tuple(calls), ONE_TOKEN)

    def _move(self, run: Run, reading: Reading) -> str | list[ToolCall]:
        self.witness.check_request(reading)
        return reading.next_move(run.agent_id)

    def _may_be_lost(self, run: Run) -> bool:
        """Whether a reply that is given now need not reach the store."""
        return False

    async def _summarise(self) -> Reply:
        await self._pause("a summary is written")
        return Reply(self.choose.choice(("", "So far, so good.", "So far, so good.")))

    # As a provider, a person and a hook

    async def tools_for_llm(self) -> list[ToolSpec]:
        return _TOOLS

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        return [ToolResult(call.id, await self._execute(call) + self._padding()) for call in calls]

    async def _execute(self, call: ToolCall) -> str:
        step = step_of(call.id)
        if call.name == "hold":
            await self._noted[step]
            return "Go on."
        if call.name in EFFECTS:
            note(f"{step} has its effect")
            self.witness.check_effect(step)
        await self._pause(f"{step} ends")
        return f"#{step}"

    async def _approve(self, request: PermissionRequest) -> str:
        await self._pause(f"{request.call_id} is approved")
        self.witness.approved.add(step_of(request.call_id))
        return "once"

    async def _mark(self, child: Run, result: RunResult) -> str | None:
        await self._pause(f"a hook sees the end of {child.agent_id}")
        return f"{result.text} #{found[1]}_hooked" if (found := MARK.search(result.text)) else None
