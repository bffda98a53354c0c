"""The application that crashes and fleets are tried on. Its model, tools and person work through a `Plan`."""

import asyncio
import json
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from retinue.delegation.subagents import AgentType
from retinue.hosting.host import Host
from retinue.protocol import Message, Reply, Request, RunResult, Spent, ToolCall, ToolResult, ToolSpec
from retinue.protocol.records import MessageAdded
from retinue.runs.context import current_run
from retinue.runs.core import RunCore
from retinue.runs.hooks import Hooks
from retinue.runs.run import Run
from retinue.stores.base import EVENTS, Logs, Store
from retinue.system.handle import core_of
from retinue.testing.rules.conversations import Problem, each_call_has_one_result
from retinue.testing.rules.window import Shown
from retinue.testing.scenarios.jobs import EFFECTS, MARK, Job, Plan, Reading, step_of
from retinue.testing.scenarios.narrow import Narrow, Window
from retinue.testing.scenarios.stage import Stage
from retinue.testing.scenarios.witness import Witness
from retinue.testing.scripted import Scripted
from retinue.testing.simulator.loop import any_moment
from retinue.tools.approvals import PermissionRequest
from retinue.transcript.reading import payload_of, read_log

_TOOLS = [
    *(ToolSpec(name, "Has an effect.", {}) for name in EFFECTS),
    *(ToolSpec(name, "Has none.", {}, safe_to_repeat=True) for name in ("look", "hold")),
]


class Outside:
    """What is outside every process, and so outlasts them. Reading its `store` never fails."""

    store: Store

    def __init__(self, choose: random.Random) -> None:
        self.choose, self.plan = choose, Plan(choose)
        self.witness = Witness(self.plan)
        self.hooked = choose.random() < 0.4
        # A child that holds still for a note would keep the slot from a sibling that the note waits for.
        holds_still = any(step.kind == "hold" for step in self.plan.steps.values())
        self.max_live = 20 if holds_still else choose.choice((1, 2, 20))
        self.room: int | None = None  # of a small window
        self.noted: set[str] = set()

    def events(self, conversation: str, type: str) -> list[dict[str, Any]]:
        events = (json.loads(line)["payload"] for line in self.store.read(conversation, EVENTS))
        return [event for event in events if event["type"] == type]


def recorded(store: Logs, conversation: str, log: str = "") -> list[Message]:
    """As they entered, whatever has been shortened since."""
    payloads = map(payload_of, read_log(store, conversation, log, log))
    return [each.message for each in payloads if isinstance(each, MessageAdded)]


def tokens_in(events: Iterable[dict[str, Any]]) -> int:
    return sum((event["spent"] or {}).get("output-tokens", 0) for event in events)


class Application:
    """One process."""

    def __init__(self, outside: Outside, stage: Stage) -> None:
        self._outside, self._stage, self._choose = outside, stage, outside.choose
        self._plan, self._witness, self._now = outside.plan, outside.witness, stage.system.loop.time
        self._notes: dict[str, asyncio.Event] = defaultdict(asyncio.Event)

    def host(self, store: Store, **options: Any) -> Host:
        outside, style, model = self._outside, self._plan.style, Scripted(self._reply)
        self._stage.note(f"a process starts, in the style {style!r}")
        window = outside.room and Window(outside.room, self._choose.random() < 0.5, self._summarise)
        return Host(
            Narrow(model, window) if window else model,
            system=self._stage.system,
            store=store,
            workspace=False,
            agents=[AgentType("worker", "Does a job.")],
            dialect="agent" if style == "agent" else "task",
            background=style == "background task",
            max_live=outside.max_live,
            tools=self,
            allow=("effect", "look", "hold"),
            on_permission=self._approve,
            hooks=Hooks(child_ended=self._mark) if outside.hooked else None,
            **options,
        )

    def _report(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            self._stage.report(*problem)

    async def _pause(self, name: str) -> None:
        draw = self._choose.random()
        if draw > 0.7:
            await asyncio.sleep(self._choose.choice((1, 1, 2)))
        if 0.3 < draw < 0.85:
            await any_moment(name)

    def _padding(self) -> str:
        return " word" * self._choose.choice((0, 100, 200, 400)) if self._outside.room else ""

    # As a model

    async def _reply(self, request: Request) -> Reply:
        handle = current_run()
        assert handle is not None
        run = core_of(handle)
        reading = Reading(self._plan, self._remembered(run, request.messages))
        self._check(run, reading)
        for step in reading.job.steps:
            if step.kind == "note" and step.name in reading.results:
                self._outside.noted.add(f"{step.name}_read")
                self._notes[f"{step.name}_read"].set()
        await self._pause(f"the model of {reading.job.name} replies")
        move = self._move(handle, reading)
        text, calls = (move, []) if isinstance(move, str) else ("", move)
        if not run.cancel_scope.suspension:  # or it was in flight then, and is made again
            text += f" {self._replied(run, reading.job)}"
        self._stage.note(f"{reading.job.name} says {text} {' '.join(f'{c.name}:{c.id}' for c in calls)}")
        return Reply(text + self._padding(), tuple(calls), Spent(output_tokens=1))

    def _remembered(self, run: RunCore, request: Sequence[Message]) -> Sequence[Message]:
        """The model remembers what has left a small window, so its right answer stays the same."""
        writer = run.transcript.writer
        if not (self._outside.room and writer):
            return request
        messages = recorded(self._outside.store, writer.conversation, run.transcript.log)
        shown = Shown(request, messages, writer.blob)
        self._report(shown.problems_with_unread())
        self._report(shown.problems_with_open_work((), ()))
        self._report(each_call_has_one_result(request))
        return messages

    def _check(self, run: RunCore, reading: Reading) -> None:
        self._report(self._witness.problems_in_request(reading))

    def _move(self, run: Run, reading: Reading) -> str | list[ToolCall]:
        return reading.next_move(run.agent_id)

    def _replied(self, run: RunCore, job: Job) -> str:
        return self._witness.replied(job, self._now())

    async def _summarise(self) -> Reply:
        await self._pause("a summary is written")
        return Reply(self._choose.choice(("", "So far, so good.", "So far, so good.")))

    # As a provider, a person and a hook

    async def tools_for_llm(self) -> list[ToolSpec]:
        return _TOOLS

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        return [ToolResult(call.id, await self._execute(call) + self._padding()) for call in calls]

    async def _execute(self, call: ToolCall) -> str:
        step = step_of(call.id)
        if call.name == "hold":
            if step not in self._outside.noted:
                await self._notes[step].wait()
            return "Go on."
        if call.name in EFFECTS:
            self._stage.note(f"{step} has its effect")
            self._report(self._witness.problems_in_effect(step))
        await self._pause(f"{step} ends")
        return f"#{step}"

    async def _approve(self, request: PermissionRequest) -> str:
        await self._pause(f"{request.call_id} is approved")
        self._witness.approved(step_of(request.call_id))
        return "once"

    async def _mark(self, child: Run, result: RunResult) -> str | None:
        await self._pause(f"a hook sees the end of {child.agent_id}")
        return f"{result.text} #{found[1]}_hooked" if (found := MARK.search(result.text)) else None
