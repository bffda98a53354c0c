"""What the built-in scenarios are made of: models, transcripts and hooks that check what they are shown."""

import asyncio
import contextlib
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from retinue.agent_loop.loop import AgentLoop
from retinue.backends.base import Backend
from retinue.delegation.subagents import AgentType, Spawn, Subagents
from retinue.hosting.agents.assignment import Assignment
from retinue.protocol import Message, Reply, Request, Spent, ToolCall
from retinue.protocol.records import MessageAdded, Payload, SubagentSettled
from retinue.runs.core import RunCore
from retinue.runs.run import Run
from retinue.stores.base import Batch, TranscriptError
from retinue.stores.sql_store import SqlStore
from retinue.system.handle import core_of
from retinue.system.port import SystemFailure
from retinue.system.system import System
from retinue.testing.scenarios.parts import this_run
from retinue.testing.scenarios.shown import check_conversation, check_request, long_question
from retinue.testing.scripted import Scripted
from retinue.testing.simulator.database import Link, Server
from retinue.testing.simulator.loop import report, settle, virtual_loop
from retinue.testing.simulator.system import SimulatedSystem
from retinue.transcript.committer import Committer
from retinue.transcript.session import Session
from retinue.transcript.transcript import Transcript
from retinue.transcript.writer import Writer

Script = Callable[[Run, Sequence[Message]], Awaitable[str | list[ToolCall]]]

WORKER = AgentType("worker", "Does a job.")
ONE_TOKEN = Spent(output_tokens=1)
_PATIENCE = 30.0


class _CountingTranscript(Transcript):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.settled: Counter[str | None] = Counter()  # by the starting call
        self._kept: set[Transcript] = set()
        self.recorded: list[Message] = []  # as they entered, whatever has been shortened since

    def record(self, payload: Payload) -> None:
        if isinstance(payload, SubagentSettled):
            self.settled[payload.call_id] += 1
        elif isinstance(payload, MessageAdded):
            self.recorded.append(payload.message)
        super().record(payload)

    def child(self, agent_id: str, meta: Mapping[str, Any] | None = None) -> Transcript:
        child = super().child(agent_id, meta)
        self._kept.add(child)  # or one that is continued would be read again, and have counted nothing
        return child


class _RefusingStore(SqlStore):
    refuses: Callable[[], bool] = staticmethod(bool)

    def append(self, batches: Sequence[Batch]) -> Sequence[TranscriptError | None]:
        if self.refuses():
            raise TranscriptError("cannot write the session: the disk is full")
        return super().append(batches)


class CountingSession(Session):
    """This session in memory counts the settle records, and fails a write when `refuses()`."""

    def __init__(self, refuses: Callable[[], bool] = bool) -> None:
        store = _RefusingStore(Link(Server(virtual_loop().world)))
        self._core = _CountingTranscript(Writer(Committer(store), "session"))
        self._core.load()
        store.refuses = refuses


class Stage:
    def __init__(self, system: System) -> None:
        assert isinstance(system, SimulatedSystem)
        self.system, self._core, self.facts = system, system.simulated, system.simulated.port.facts
        self.number = itertools.count(1).__next__
        self._tokens: Counter[RunCore] = Counter()
        self._late: Counter[Transcript] = Counter()  # tokens of children, after their parent's result
        self._taken_over: dict[Transcript, dict[RunCore, int]] = defaultdict(dict)
        self._parked: Counter[tuple[str, str, str]] = Counter()

    # Parts

    def call(self, name: str, arguments: dict[str, Any]) -> ToolCall:
        return ToolCall(f"c{self.number()}", name, json.dumps(arguments))

    def task(self, prompt: str) -> ToolCall:
        return self.call("task", {"agent-type": "worker", "prompt": prompt})

    def wait(self, agent_id: str) -> ToolCall:
        return self.call("task_wait", {"agent-id": agent_id})

    def answer(self, agent_id: str) -> ToolCall:
        return self.call("task_answer", {"agent-id": agent_id, "answer": f"for {agent_id}"})

    def model(self, script: Script) -> Backend:
        """Makes a model that follows a script. Each reply costs one token."""

        async def reply(request: Request) -> Reply:
            self._check_request(core_of(run := this_run()), request.messages)
            said = await script(run, request.messages)
            self.count_token(run)
            return Reply(said, (), ONE_TOKEN) if isinstance(said, str) else Reply("", tuple(said), ONE_TOKEN)

        return self._backend(reply)

    def _backend(self, reply: Callable[[Request], Awaitable[Reply]]) -> Backend:
        return Scripted(reply)

    def loop(self, script: Script, session: CountingSession | None = None, **options: Any) -> AgentLoop:
        session = session or CountingSession()
        return AgentLoop([self.model(script)], system=self.system, session=session, **options)

    def subagents(self, spawn: Spawn, after_hook: Callable[[], Any] = bool, **options: Any) -> Subagents:
        def on_park(agent_id: str, call_id: str, tool: str) -> Any:
            self._parked[agent_id, call_id, tool] += 1
            return after_hook()

        def on_unpark(agent_id: str, call_id: str, tool: str, outcome: str) -> Any:
            self._parked[agent_id, call_id, tool] -= 1
            if self._parked[agent_id, call_id, tool]:
                report("question.park-hooks", f"{call_id} was not parked exactly once when it unparked")
            return after_hook()

        hooks = {"on_child_park": on_park, "on_child_unpark": on_unpark}
        return Subagents(self.system, types=[WORKER], spawn=spawn, **{**hooks, **options})

    def spend(self, run: Run) -> None:
        if run.add_spend(ONE_TOKEN):
            self.count_token(run)

    def count_token(self, spender: Run) -> None:
        run: RunCore | None = core_of(spender)
        while run:
            self._tokens[run] += 1
            self._late[run.transcript] += run.over
            run = run.parent

    async def ask(self, run: Run, schema: dict[str, Any] | None = None) -> str:
        outcome = await run.ask_parent(long_question(self.number()), schema)
        content = str(outcome.content)
        if outcome.action == "accept" and f"for {run.agent_id}" not in content:
            report("question.refusal", f"{run.agent_id} got {content}, which nobody wrote for it")
        return content

    # Checks

    async def drain(self) -> None:
        """Waits for wedged children too, and for those that a stubborn `spawn` has yet to build."""
        while True:
            await settle()
            if undrained := [run for run in self.facts.runs if not run.drained.done()]:
                await undrained[-1].drained
            elif self._core.has_stragglers():
                await asyncio.sleep(_PATIENCE)
            else:
                return self._check_for_errors()

    async def finish(self) -> None:
        await self.drain()
        for run in self.facts.runs:
            self._check_spend(run)
        for agent_id, call_id, _ in +self._parked:
            report("question.park-hooks", f"{call_id} parked on {agent_id}, and never unparked")
        for transcript in self._transcripts:
            check_conversation(transcript.recorded)
        for child in self.facts.children.values():
            session, origin = (
                child.scope.run and child.scope.run.transcript,
                child.end and child.end.verdict.origin,
            )
            if origin and isinstance(session, _CountingTranscript) and session.settled[origin.call_id] != 1:
                report(
                    "life.settle-once", f"the end of {child.agent_id} has no record, or two", child.scope.id
                )
        if not self._core.closing:
            await self._check_buses()

    @property
    def _transcripts(self) -> list[_CountingTranscript]:
        transcripts = dict.fromkeys(run.transcript for run in self.facts.runs)
        return [each for each in transcripts if isinstance(each, _CountingTranscript)]

    @property
    def messages(self) -> list[Message]:
        """Lists the messages of all conversations, also those that never came to a request."""
        return [message for each in self._transcripts for message in each.recorded]

    def _check_spend(self, run: RunCore) -> None:
        """Checks a run's bill. A root may also report, once, what came too late for an earlier run."""
        billed, spent = (run.ledger.spent and run.ledger.spent.total_tokens) or 0, self._tokens[run]
        taken_over = self._taken_over[run.transcript]
        excess = taken_over[run] = billed - spent
        if excess < 0 or (excess and run.link) or sum(taken_over.values()) > self._late[run.transcript]:
            report("spend.subtree", f"{run.stream.run_id} was billed {billed} tokens for {spent} spent")

    def _check_request(self, run: RunCore, messages: Sequence[Message]) -> None:
        self._check_spend(run)
        session = run.transcript
        assert isinstance(session, _CountingTranscript) and session.writer
        children = [
            child
            for child in self.facts.children.values()
            if child.scope.run and child.scope.run.transcript is session
            if not (child.end or child.scope.failed) or (child.run and isinstance(child.run.link, Assignment))
        ]
        questions = [
            question.message
            for question in self.facts.questions.values()
            if question.child in children and not (question.child.end or question.outcome.done())
        ]
        open_work = [*(child.agent_id for child in children), *questions]
        check_request(messages, session.recorded, session.writer.blob, open_work)
        for origin in (message.origin for message in messages):
            if origin and origin.kind == "subagent" and not session.settled[origin.call_id]:
                report("life.settle-once", f"a model saw the end of {origin.agent_id} unrecorded")

    async def _check_buses(self) -> None:
        """Checks that each answer owed was shown, or is queued for a next run, and that no more is open."""
        origins = (message.origin for message in self.messages)
        heard = {origin.operation for origin in origins if origin and origin.kind == "subagent"}
        for bus in dict.fromkeys(run.bus for run in self.facts.runs if run.bus and run.bus.used):
            with contextlib.suppress(SystemFailure):  # an injected fault can hit these requests too
                heard |= {turn.origin.operation for turn in await bus.drain() if turn.origin}
                await settle()
                if (await bus.survey(1)).operations:
                    report("background.closed", "every run has drained, and an operation is open", bus.id)
        if "bus" in self.facts.deaths or any(fault.actor == "bus" for fault in self.facts.faults):
            return  # turns may have gone with the drain that the bus was handling
        for child in self.facts.children.values():
            if child.end and child.end.turn and child.operation not in heard:
                report("background.said-once", f"the answer of {child.agent_id} was lost", child.scope.id)

    def _check_for_errors(self) -> None:
        facts = self.facts
        injected = {fault.scope for fault in facts.faults if "InjectedFault" in fault.error}
        related = injected | {s.id for s in facts.scopes.values() if injected & {s.bus, s.pool.id}}
        for fault in facts.faults:
            if not (facts.deaths or fault.scope in related):
                report("system.supervision", f"the {fault.actor} raised:\n{fault.traceback}", fault.scope)
        for error in (*facts.host_errors, *virtual_loop().errors):
            report("system.supervision", f"the host raised: {error}")
        for run in facts.runs:
            result = run.result.get()
            if result.reason == "park-idle":
                report("system.no-deadlock", f"{run.stream.run_id} waited in vain: {result.detail}")
            elif result.reason == "context-overflow":
                report("context.endless", f"{run.stream.run_id} found no room: {result.detail}")
            elif result.reason in ("error", "model-error") and "on purpose" not in str(result.detail):
                report("system.supervision", f"{run.stream.run_id} failed: {result.detail}")
