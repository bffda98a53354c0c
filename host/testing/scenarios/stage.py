"""What the built-in scenarios are made of: models, transcripts and hooks that check what they are shown."""

import asyncio
import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import msgspec

from retinue.agent_loop.loop import AgentLoop
from retinue.backends.base import Backend
from retinue.delegation.subagents import AgentType, Spawn, Subagents
from retinue.hosting.agents.assignment import Assignment
from retinue.protocol import Message, Reply, Request, Spent, ToolCall
from retinue.protocol.records import MessageAdded, Payload, SubagentSettled
from retinue.runs.bus import BusCore
from retinue.runs.context import current_run
from retinue.runs.core import RunCore
from retinue.runs.run import Run
from retinue.stores.base import Batch
from retinue.stores.sql_store import SqlStore
from retinue.stores.sqlite import InMemory
from retinue.system.handle import core_of
from retinue.system.port import SystemFailure
from retinue.system.system import System
from retinue.testing.rules.conversations import each_call_has_one_result, long_question, problems_in
from retinue.testing.rules.facts import is_stand_in
from retinue.testing.rules.window import Shown
from retinue.testing.scenarios.narrow import Narrow, Window
from retinue.testing.scripted import Scripted
from retinue.testing.simulator.loop import settle
from retinue.testing.simulator.system import SimulatedSystem
from retinue.transcript.committer import Committer
from retinue.transcript.reading import TranscriptError
from retinue.transcript.session import Session
from retinue.transcript.transcript import Transcript
from retinue.transcript.writer import Writer

Script = Callable[[Run, Sequence[Message]], Awaitable[str | list[ToolCall]]]

_TYPES = (AgentType("worker", "Does a job."),)
_PATIENCE = 30.0
_ONE_TOKEN = Spent(output_tokens=1)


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
    """In memory. It counts the settle records, and its store fails a write when `refuses()`."""

    def __init__(self, refuses: Callable[[], bool] = bool) -> None:
        store = _RefusingStore(InMemory())
        self._core = _CountingTranscript(Writer(Committer(store), "session"))
        self._core.load()
        store.refuses = refuses


class Stage:
    def __init__(self, system: System) -> None:
        assert isinstance(system, SimulatedSystem)
        self.system, self.core = system, system.simulated
        self.facts, self.report = self.core.watch.facts, self.core.watch.report
        self.note, self.number = self.core.note, itertools.count(1).__next__
        self.window: Window | None = None
        self._transcripts: dict[_CountingTranscript, None] = {}
        self._tokens: Counter[RunCore] = Counter()
        self._late: Counter[Transcript] = Counter()  # tokens of children, after their parent's result
        self._taken_over: dict[Transcript, dict[RunCore, int]] = defaultdict(dict)
        self._parked: Counter[tuple[str, str, str]] = Counter()

    # Parts

    def call(self, name: str, arguments: dict[str, Any]) -> ToolCall:
        return ToolCall(f"c{self.number()}", name, msgspec.json.encode(arguments).decode())

    def task(self, prompt: str) -> ToolCall:
        return self.call("task", {"agent-type": "worker", "prompt": prompt})

    def wait(self, agent_id: str) -> ToolCall:
        return self.call("task_wait", {"agent-id": agent_id})

    def answer(self, agent_id: str) -> ToolCall:
        return self.call("task_answer", {"agent-id": agent_id, "answer": f"for {agent_id}"})

    def model(self, script: Script) -> Backend:
        """Each reply costs one token."""

        async def reply(request: Request) -> Reply:
            run = current_run()
            assert run is not None
            self._check_request(core_of(run), request.messages)
            said = await script(run, request.messages)
            self._count_token(core_of(run))
            return (
                Reply(said, spent=_ONE_TOKEN) if isinstance(said, str) else Reply("", tuple(said), _ONE_TOKEN)
            )

        return Narrow(Scripted(reply), self.window) if self.window else Scripted(reply)

    def loop(self, script: Script, session: CountingSession | None = None, **options: Any) -> AgentLoop:
        session = session or CountingSession()
        loop = AgentLoop([self.model(script)], system=self.system, session=session, **options)
        self._follow(core_of(session))
        return loop

    def subagents(self, spawn: Spawn, after_hook: Callable[[], Any] = bool, **options: Any) -> Subagents:
        def on_park(agent_id: str, call_id: str, tool: str) -> Any:
            self._parked[agent_id, call_id, tool] += 1
            return after_hook()

        def on_unpark(agent_id: str, call_id: str, tool: str, outcome: str) -> Any:
            self._parked[agent_id, call_id, tool] -= 1
            if self._parked[agent_id, call_id, tool]:
                self.report("question.park-hooks", f"{call_id} was not parked exactly once when it unparked")
            return after_hook()

        hooks = {"on_child_park": on_park, "on_child_unpark": on_unpark}
        return Subagents(self.system, types=_TYPES, spawn=spawn, **{**hooks, **options})

    def spend(self, run: Run) -> None:
        if run.add_spend(_ONE_TOKEN):
            self._count_token(core_of(run))

    def summary(self, text: str) -> Reply:
        """It costs one token too."""
        run = current_run()
        assert run is not None
        self._count_token(core_of(run))
        return Reply(text, spent=_ONE_TOKEN)

    async def ask(self, run: Run, schema: dict[str, Any] | None = None) -> str:
        outcome = await run.ask_parent(long_question(self.number()), schema)
        content = str(outcome.content)
        if outcome.action == "accept" and f"for {run.agent_id}" not in content:
            self.report("question.refusal", f"{run.agent_id} got {content}, which nobody wrote for it")
        return content

    # Checks

    async def all_drained(self) -> None:
        """Wedged children included, and those that a stubborn `spawn` has yet to build."""
        while True:
            await settle()
            if undrained := [run for run in self.facts.runs if not run.drained.done()]:
                await undrained[-1].drained
            elif self.core.has_stragglers():
                await asyncio.sleep(_PATIENCE)
            else:
                return

    async def finish(self) -> None:
        await self.all_drained()
        self.check_for_errors()
        for run in self.facts.runs:
            self._check_spend(run)
        for key in +self._parked:
            self.report("question.park-hooks", f"{key[1]} parked on {key[0]}, and never unparked")
        for transcript in self._transcripts:
            for problem in problems_in(transcript.recorded):
                self.report(*problem)
        self._check_records()
        if not self.core.closing:
            await self._check_buses(self.messages)

    @property
    def messages(self) -> list[Message]:
        """Of all conversations, also those that never came to a request."""
        transcripts = dict.fromkeys([*self._transcripts, *(run.transcript for run in self.facts.runs)])
        return [
            message
            for each in transcripts
            if isinstance(each, _CountingTranscript)
            for message in each.recorded
        ]

    def _follow(self, transcript: Transcript) -> _CountingTranscript:
        assert isinstance(transcript, _CountingTranscript)
        self._transcripts[transcript] = None
        return transcript

    def _count_token(self, run: RunCore | None) -> None:
        while run:
            self._tokens[run] += 1
            self._late[run.transcript] += run.over
            run = run.parent

    def _check_spend(self, run: RunCore) -> None:
        """A root may also report what came too late for an earlier run of its conversation, but only once."""
        billed = (run.ledger.spent and run.ledger.spent.total_tokens) or 0
        taken_over = self._taken_over[run.transcript]
        excess = taken_over[run] = billed - self._tokens[run]
        if excess < 0 or (excess and run.link) or sum(taken_over.values()) > self._late[run.transcript]:
            self.report(
                "spend.subtree",
                f"{run.stream.run_id} was billed {billed} tokens for {self._tokens[run]} spent",
            )

    def _check_request(self, run: RunCore, messages: Sequence[Message]) -> None:
        self._check_spend(run)
        session = self._follow(run.transcript)
        self._check_window(run, session, messages)
        self._check_said_once(session.recorded)
        for message in messages:
            if (
                message.origin
                and message.origin.kind == "subagent"
                and not session.settled[message.origin.call_id]
            ):
                self.report(
                    "life.settle-once", f"a model saw the end of {message.origin.agent_id} unrecorded"
                )

    def _check_said_once(self, recorded: Sequence[Message]) -> None:
        """A wait may ask for an answer again, but no turn repeats one."""
        heard = set()
        for message in recorded:
            origin = message.origin
            if origin and origin.kind == "subagent" and origin.operation and not is_stand_in(message.content):
                if origin.operation in heard and message.role == "user":
                    self.report("background.said-once", f"a model heard {origin.agent_id} twice")
                heard.add(origin.operation)

    def _check_window(self, run: RunCore, session: _CountingTranscript, messages: Sequence[Message]) -> None:
        assert session.writer is not None
        shown = Shown(messages, session.recorded, session.writer.blob)
        children = [
            child
            for child in self.facts.children.values()
            if (parent := child.scope.run) and parent.transcript is session
            if not (child.end or child.scope.failed) or (child.run and isinstance(child.run.link, Assignment))
        ]
        questions = [
            question.message
            for question in self.facts.questions.values()
            if question.child in children and not (question.child.end or question.outcome.done())
        ]
        for problem in (
            *shown.problems_with_unread(),
            *shown.problems_with_open_work(children, questions),
            *each_call_has_one_result(messages),
        ):
            self.report(*problem)

    def _check_records(self) -> None:
        for child in self.facts.children.values():
            session = child.scope.run.transcript if child.scope.run else None
            origin = child.end.verdict.origin if child.end else None
            if (
                origin
                and isinstance(session, _CountingTranscript)
                and (count := session.settled[origin.call_id]) != 1
            ):
                self.report(
                    "life.settle-once", f"the end of {child.agent_id} has {count} records", child.scope.id
                )

    async def _check_buses(self, messages: list[Message]) -> None:
        """Every answer that was owed has been shown, or is queued for a next run. Nothing else is open."""
        heard = {
            message.origin.operation
            for message in messages
            if message.origin and message.origin.kind == "subagent"
        }
        buses: dict[BusCore, None] = {run.bus: None for run in self.facts.runs if run.bus and run.bus.used}
        for bus in buses:
            with contextlib.suppress(SystemFailure):  # an injected fault can hit these requests too
                heard |= {turn.origin.operation for turn in await bus.drain() if turn.origin}
                await settle()
                if (await bus.survey(1)).operations:
                    self.report(
                        "background.closed", "every run has drained, and an operation is open", bus.id
                    )
        if "bus" in self.facts.deaths or any(fault.actor == "bus" for fault in self.facts.faults):
            return  # turns may have gone with the drain that the bus was handling
        for child in self.facts.children.values():
            if child.end and child.end.turn and child.operation not in heard:
                self.report(
                    "background.said-once", f"the answer of {child.agent_id} was lost", child.scope.id
                )

    def check_for_errors(self) -> None:
        facts = self.facts
        injected = {fault.scope for fault in facts.faults if "InjectedFault" in fault.error}
        related = injected | {s.id for s in facts.scopes.values() if injected & {s.bus, s.pool.id}}
        for fault in facts.faults:
            if not (facts.deaths or fault.scope in related):
                self.report(
                    "system.supervision", f"the {fault.actor} raised:\n{fault.traceback}", fault.scope
                )
        errors: list[Any] = [*facts.host_errors, *self.system.loop.errors]  # type: ignore[attr-defined]
        for error in errors:
            self.report("system.supervision", f"the host raised: {error}")
        for run in facts.runs:
            result = run.result.get()
            if result.reason == "park-idle":
                self.report("system.no-deadlock", f"{run.stream.run_id} waited in vain: {result.detail}")
            elif result.reason == "context-overflow":
                self.report("context.endless", f"{run.stream.run_id} found no room: {result.detail}")
            elif result.reason in ("error", "model-error") and "on purpose" not in str(result.detail):
                self.report("system.supervision", f"{run.stream.run_id} failed: {result.detail}")
