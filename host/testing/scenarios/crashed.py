"""A scenario for each seed, in which a tree must finish its jobs though its process keeps dying."""

import asyncio
import contextlib
import json
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence

from retinue.delegation.subagents import AgentType
from retinue.hosting.conversations.chat import Chat
from retinue.hosting.host import Host
from retinue.protocol import Reply, Request, RunResult, Spent, ToolCall, ToolResult, ToolSpec
from retinue.runs.cancel_scope import SUSPENDED
from retinue.runs.context import current_run
from retinue.runs.hooks import Hooks
from retinue.runs.run import Run
from retinue.stores.base import EVENTS, Store, StoreUnreachable
from retinue.system.handle import core_of
from retinue.system.system import System
from retinue.testing.rules.conversations import Problem
from retinue.testing.scenarios.jobs import EFFECTS, MARK, Job, Plan, Reading
from retinue.testing.scenarios.stage import Stage
from retinue.testing.scenarios.witness import Witness
from retinue.testing.scripted import Scripted
from retinue.testing.simulator.crashing import Crashing
from retinue.testing.simulator.loop import any_moment
from retinue.testing.simulator.trace import Trace
from retinue.tools.desk import PermissionRequest
from retinue.transcript.writer import OUTAGE_PATIENCE

_MAX_STEPS = 200_000
_STEPS_FOR_A_CALL = 60
_TOOLS = [
    *(ToolSpec(name, "Has an effect.", {}) for name in EFFECTS),
    *(ToolSpec(name, "Has none.", {}, safe_to_repeat=True) for name in ("look", "hold")),
]


def crashed(seed: int, trace: Trace | None = None) -> Crashing[None]:
    """The scenario of this seed, with the crashes and the ordering of this seed, ready to `run`."""
    return _Service(seed, trace).crashing


class _Service:
    """What is outside the process, and so outlasts it."""

    def __init__(self, seed: int, trace: Trace | None) -> None:
        choose = self.choose = random.Random(f"crashed scenario {seed}")
        self.plan = Plan(choose)
        self.witness = Witness(self.plan)
        self.hooked = choose.random() < 0.4
        # A child that holds still for a note would keep the slot from a sibling that the note waits for.
        holds_still = any(step.kind == "hold" for step in self.plan.steps.values())
        self.max_live = 20 if holds_still else choose.choice((1, 2, 20))
        self.noted: set[str] = set()
        self._crashes_seen = 0
        self.outage: tuple[float, float] | None = None
        self.crashing = Crashing(self._serve, seed, 0, trace, choose.choice((1, 1, 2, 3, 5)), _MAX_STEPS)
        self.crashing.span = _STEPS_FOR_A_CALL * (len(self.plan.steps) + len(self.plan.jobs))

    async def _serve(self, system: System, store: Store) -> None:
        crashes = self.crashing.history[self._crashes_seen :]  # a process may die before it gets here
        self._crashes_seen += len(crashes)
        if crashes:
            self.witness.interrupted()
        if self.outage:
            self.witness.lost_unsaved(self.outage[0])
        if "killed" in crashes:
            self.witness.lost_unsaved(system.loop.time())
        self.outage = None
        self.crashing.store.is_away = lambda: bool(self.outage and system.loop.time() < self.outage[1])
        await _Process(self, Stage(system)).serve(store)


class _Process:
    """An application that resumes what it finds, with its model and its tools."""

    def __init__(self, service: _Service, stage: Stage) -> None:
        self._service, self._stage, self._choose = service, stage, service.choose
        self._plan, self._witness, self._now = service.plan, service.witness, stage.system.loop.time
        self._notes: dict[str, asyncio.Event] = defaultdict(asyncio.Event)

    async def serve(self, store: Store) -> None:
        style = self._plan.style
        self._stage.note(f"a process starts, in the style {style!r}")
        host = Host(
            Scripted(self._reply),
            system=self._stage.system,
            store=store,
            workspace=False,
            agents=[AgentType("worker", "Does a job.")],
            dialect="agent" if style == "agent" else "task",
            background=style == "background task",
            max_live=self._service.max_live,
            tools=self,
            allow=("effect", "look", "hold"),
            on_permission=self._approve,
            hooks=Hooks(child_ended=self._mark) if self._service.hooked else None,
        )
        async with host, host.conversation(id="ticket") as chat:
            meddling = asyncio.create_task(self._meddle(chat))
            try:
                await self._converse(chat)
            finally:
                meddling.cancel()
        await self._stage.all_drained()
        self._stage.check_for_errors()

    async def _converse(self, chat: Chat) -> None:
        begun = [job for job in self._plan.prompts if _is_begun(job, chat)]
        for job in self._plan.prompts[max(0, len(begun) - 1) :]:
            while (result := await (run := _go_on(job, chat)).result).reason == SUSPENDED:
                self._witness.interrupted()
                await self._wait_for_the_store()
            self._report(
                self._witness.problems_in_result(job, result, self._service.hooked, self._billed(run))
            )
        await self._wait_for_the_store()

    def _billed(self, run: Run) -> int:
        """By the stored events, since a process that is stopped does not see its own result."""
        events = [json.loads(line)["payload"] for line in self._service.crashing.store.read("ticket", EVENTS)]
        ends = [each for each in events if (each["type"], each["run-id"]) == ("run-ended", run.id)]
        return sum((each["spent"] or {}).get("output-tokens", 0) for each in ends)

    async def _wait_for_the_store(self) -> None:
        if outage := self._service.outage:
            await asyncio.sleep(outage[1] - self._now())

    async def _meddle(self, chat: Chat) -> None:
        choose, draw = self._choose, self._choose.random()
        if draw > 0.35:
            return
        await asyncio.sleep(choose.choice((0, 0, 1, 2)))
        if draw < 0.15:
            seconds = choose.choice((1, OUTAGE_PATIENCE * 1.5))
            await any_moment(f"the store goes away for {seconds:g} s")
            self._service.outage = (self._now(), self._now() + seconds)
        else:
            grace = choose.choice((0, 0.5, 5))
            await any_moment(f"the conversation is suspended, with a grace of {grace:g} s")
            with contextlib.suppress(StoreUnreachable):
                await chat.suspend(grace)

    def _report(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            self._stage.report(*problem)

    async def _pause(self, name: str) -> None:
        draw = self._choose.random()
        if draw > 0.7:
            await asyncio.sleep(self._choose.choice((1, 1, 2)))
        if 0.3 < draw < 0.85:
            await any_moment(name)

    # As a model

    async def _reply(self, request: Request) -> Reply:
        run, reading = current_run(), Reading(self._plan, request.messages)
        assert run is not None
        self._report(self._witness.problems_in_request(reading))
        for step in reading.job.steps:
            if step.kind == "note" and step.name in reading.results:
                self._service.noted.add(f"{step.name}_read")
                self._notes[f"{step.name}_read"].set()
        await self._pause(f"the model of {reading.job.name} replies")
        move = reading.next_move(run.agent_id)
        text, calls = (move, []) if isinstance(move, str) else ("", move)
        if not core_of(run).cancel_scope.suspension:  # or it was in flight then, and is made again
            text += f" {self._witness.replied(reading.job, self._now())}"
        self._stage.note(f"{reading.job.name} says {text} {' '.join(f'{c.name}:{c.id}' for c in calls)}")
        return Reply(text, tuple(calls), Spent(output_tokens=1))

    # As a provider, a person and a hook

    async def tools_for_llm(self) -> list[ToolSpec]:
        return _TOOLS

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        return [ToolResult(call.id, await self._execute(call)) for call in calls]

    async def _execute(self, call: ToolCall) -> str:
        if call.name == "hold":
            if call.id not in self._service.noted:
                await self._notes[call.id].wait()
            return "Go on."
        if call.name in EFFECTS:
            self._stage.note(f"{call.id} has its effect")
            self._report(self._witness.problems_in_effect(call.id))
        await self._pause(f"{call.id} ends")
        return f"#{call.id}"

    async def _approve(self, request: PermissionRequest) -> str:
        await self._pause(f"{request.call_id} is approved")
        self._witness.approved(request.call_id)
        return "once"

    async def _mark(self, child: Run, result: RunResult) -> str | None:
        await self._pause(f"a hook sees the end of {child.agent_id}")
        return f"{result.text} #{found[1]}_hooked" if (found := MARK.search(result.text)) else None


def _is_begun(job: Job, chat: Chat) -> bool:
    """A suspend before a run's first step leaves its prompt in the inbox."""
    waiting = [posted.text for posted in core_of(chat).history().inbox.values()]
    return job.brief in (*waiting, *(message.content for message in chat.messages))


def _go_on(job: Job, chat: Chat) -> Run:
    return chat.resume() if _is_begun(job, chat) else chat.run(job.brief)
