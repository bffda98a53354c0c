"""`delegate`, `map` and `call` for one attempt of some code.

Each is a call beside the conversation, by the same road as a model's. `delegate` calls the very tool with
which the agent's model would start a child.
"""

import asyncio
import itertools
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from retinue.agent_loop.opening import OUTPUT_RETRIES
from retinue.agent_loop.rounds import Rounds
from retinue.protocol import Attachment, Backlog, QuestionOutcome, RunResult, ToolCall, ToolResult
from retinue.protocol import records as r
from retinue.protocol.attachments import as_attachments
from retinue.protocol.limits import check_count, check_key, check_prompt
from retinue.protocol.names import ASK_PARENT, ASK_USER, CONCURRENT, SEND_MESSAGE, TASK
from retinue.protocol.text import one_line
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.calls import CALL_ID, check_not_stopped
from retinue.runs.core import RunCore
from retinue.runs.parts import Order
from retinue.system.future import Promise, start_task
from retinue.transcript.reading import encode
from retinue.workflows.journal import Journal, Placed, Step
from retinue.workflows.pacing import Pacing, Window

MAX_SCRIPT_ERRORS = 1000  # a refusal is a value, so a script could collect them for ever
MAX_LAZY_REFUSALS = 10_000  # likewise a map, if its prompts have no length
_LABEL_CHARACTERS = 60
_REPLAYED_IN_A_TURN = 256
_PENDING = RunResult("cancelled")
_ENDLESS = "{:,} children of one map were refused, which is the limit for prompts that have no length"
_NOT_IN_CODE = "delegate, map and call work only while a coded agent or a tool is running"


class Kind(NamedTuple):
    """This is an agent type, under the name that its host knows it by."""

    name: str
    answer_format: AnswerFormat | None


class Delegates(NamedTuple):
    """A host tells its agents' code this. `find` raises a `ValueError` for a type that it lacks."""

    tool: str
    find: Callable[[str], Kind]
    max_live: int


class _Request(NamedTuple):
    step: Step
    call: ToolCall
    order: Order


class Workflow:
    """The steps of one attempt. It must be made in the code's own task, or that of its tool call."""

    def __init__(self, delegates: Delegates, run: RunCore, by: r.Starter) -> None:
        assert isinstance(run.rounds, Rounds)
        self._delegates, self._run, self._rounds = delegates, run, run.rounds
        history = run.transcript.history
        if by == "code":
            assert history.code_key is not None
            within, attempt = "", history.code_key
            has_past = self._rounds.is_resumed or history.length > 1
        else:
            within = CALL_ID.get() or ""
            if (attempt := history.call_key(within) or "") == "":
                raise RuntimeError(_NOT_IN_CODE)
            has_past = by == "script" or self._rounds.is_replay(within)
        self._order = Order(by, within, run.loop.time(), self._relay)
        self._journal, self._pacing = Journal(run.transcript, attempt, by), Pacing(run)
        self._is_loaded, self._loading = not has_past, asyncio.Lock()
        self._keyed: dict[Step, Promise[Placed | None]] = {}
        self._places = itertools.count()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_closed, self._errors = False, 0
        self._backlog = self._backlog_told = Backlog()

    # For the code

    async def delegate(
        self, type: str, prompt: str, key: str | None, output: Any, attachments: Sequence[Attachment]
    ) -> RunResult:
        kind, attachments = self._kind(type, output), as_attachments(attachments)
        await self.load()
        step = self._child_step(kind, prompt, None if key is None else check_key(key), attachments)
        request = self._child(step, kind, prompt, attachments)
        place, ended = await (self._perform(request) if key is None else self._perform_once(request))
        await self._pacing.turn_of(place)
        return _result_of(ended, kind)

    async def map(
        self, type: str, prompts: Iterable[str] | AsyncIterable[str], limit: int | None, output: Any
    ) -> list[RunResult]:
        kind = self._kind(type, output)
        _check_map(prompts, limit)
        await self.load()
        results: list[RunResult] = []
        faults: list[Exception] = []
        running: set[asyncio.Task[None]] = set()
        window = Window(self._pacing, limit or self._delegates.max_live)

        async def fill(index: int, step: Step, prompt: str) -> None:
            place = None
            try:
                place, ended = await self._perform(self._child(step, kind, prompt))
                results[index] = _result_of(ended, kind)
            except Exception as fault:  # such as a spent budget; what is under way may still finish
                faults.append(fault)
            finally:
                window.end(next(self._places) if place is None else place)

        left, errors_before = len(prompts) if isinstance(prompts, Sized) else 0, self._errors
        self._count(waiting=left)
        try:
            async for prompt in _each(prompts):
                step = self._child_step(kind, prompt)
                if left:
                    left -= 1
                    self._count(waiting=-1)
                if recalled := self._recall(step):
                    results.append(_result_of(recalled.ended, kind))
                    window.end(recalled.place)
                    if len(results) % _REPLAYED_IN_A_TURN == 0:
                        await asyncio.sleep(0)
                else:
                    results.append(_PENDING)
                    running.add(task := start_task(fill(len(results) - 1, step, prompt)))
                    task.add_done_callback(running.discard)
                await window.add()
                check_not_stopped(self._run)
                if self._errors - errors_before >= MAX_LAZY_REFUSALS and not isinstance(prompts, Sized):
                    faults.append(RuntimeError(_ENDLESS.format(MAX_LAZY_REFUSALS)))
                if faults:
                    break
            await window.empty()
        finally:
            for task in running:
                task.cancel()
            self._count(waiting=-left)
            self._tell_backlog()
        check_not_stopped(self._run)
        if faults:
            raise faults[0]
        return results

    async def call(self, tool: str, arguments: Mapping[str, Any]) -> ToolResult:
        place, ended = await self._call(tool, arguments, self._order)
        await self._pacing.turn_of(place)
        return ended.result

    async def load(self) -> None:
        """Reads what earlier attempts were given. The first step does so, unless it has been done."""
        async with self._loading:  # always, so that no step overtakes one that has waited here
            if not self._is_loaded:
                await self._run.save()
                await self._journal.load()
                self._is_loaded = True
        self._pacing.note_asking()

    def pace_by(self, at_rest: asyncio.Event) -> None:
        self._pacing.at_rest = at_rest

    def complete(self) -> None:
        """Records that the code has ended well, so that no later attempt inherits its children."""
        self._run.record(r.CodeCompleted(by=self._order.by, attempt=self._journal.attempt))

    def close(self) -> None:
        """Stops whatever the code has left running, now that it has ended."""
        self._is_closed = True
        self._journal.close()
        self._pacing.close()
        for task in self._tasks:
            task.cancel()

    # One step

    def _kind(self, type: str, output: Any) -> Kind:
        kind = self._delegates.find(check_prompt(type, "an agent type"))
        return kind if output is None else Kind(kind.name, AnswerFormat(output, OUTPUT_RETRIES))

    def _step(self, content: object, key: str | None) -> Step:
        self._check_open()
        return self._journal.step(content, key)

    def _check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError(_NOT_IN_CODE)

    def _child_step(
        self, kind: Kind, prompt: str, key: str | None = None, attachments: tuple[Attachment, ...] = ()
    ) -> Step:
        _check_prompt(prompt)
        schema = kind.answer_format and kind.answer_format.schema
        return self._step(["delegate", kind.name, prompt, schema, attachments], key)

    def _child(
        self, step: Step, kind: Kind, prompt: str, attachments: tuple[Attachment, ...] = ()
    ) -> _Request:
        label = one_line(prompt, _LABEL_CHARACTERS)
        if self._delegates.tool == TASK:
            arguments = {"agent-type": kind.name, "prompt": prompt, "label": label}
        else:
            arguments = {"subagent_type": kind.name, "prompt": prompt, "description": label}
        order = self._order._replace(answer_format=kind.answer_format, attachments=attachments)
        return _Request(step, ToolCall(step.id, self._delegates.tool, encode(arguments).decode()), order)

    async def _call(
        self, tool: str, arguments: Mapping[str, Any], order: Order, key: str | None = None
    ) -> Placed:
        if check_prompt(tool, "a tool's name") in (*CONCURRENT, SEND_MESSAGE):
            raise ValueError(f"code cannot call {tool}: start an agent with delegate or map")
        try:
            content = msgspec.to_builtins(arguments, order="sorted")  # a set's order differs in each process
        except TypeError as error:
            raise TypeError(f"the arguments of {tool} must be JSON: {error}") from None
        await self.load()
        step = self._step(["call", tool, content], key)
        call = ToolCall(step.id, tool, check_prompt(encode(arguments).decode(), f"the call of {tool}"))
        return await self._perform(_Request(step, call, order))

    def _recall(self, step: Step) -> Placed | None:
        if recalled := self._journal.recall(step):
            self._pacing.note_asking()
            if recalled.ended.child:
                self._count(reused=1)
        return recalled

    async def _perform(self, request: _Request) -> Placed:
        self._check_open()
        task = asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        try:
            return await self._replay(request) or await self._make_call(request)
        finally:
            self._tasks.discard(task)

    async def _replay(self, request: _Request) -> Placed | None:
        """Lets a step end as it did before. Gives None if it has yet to end."""
        recalled = self._recall(request.step)
        has_ended = recalled and recalled.ended.cancelled_after is None
        is_open = self._run.transcript.history.open_call(request.call.id)
        if not (has_ended or is_open) and (seconds := self._journal.take_cancel(request.step)) is not None:
            await self._pacing.wait_for_cancel(request.call.name, seconds)
        return recalled

    async def _make_call(self, request: _Request) -> Placed:
        if self._order.by == "script" and self._errors >= MAX_SCRIPT_ERRORS:
            raise RuntimeError(f"{self._errors:,} steps were refused or gave an error, which is the limit")
        self._tell_backlog()
        ended = await self._rounds.new_round().run_aside(request.call, request.order)
        if ended.result.is_error and ended.child is None:
            self._errors += 1
        return Placed(next(self._places), ended)

    async def _perform_once(self, request: _Request) -> Placed:
        """Gives a repeated key the first call's result, or takes over if that one is cancelled."""
        while first := self._keyed.get(request.step):
            if placed := await first:
                return placed
        promise = self._keyed[request.step] = Promise(None)
        try:
            promise.resolve(placed := await self._perform(request))
            return placed
        finally:
            if not promise.done():
                del self._keyed[request.step]
                promise.resolve(None)

    def _count(self, *, waiting: int = 0, reused: int = 0) -> None:
        self._backlog = Backlog(self._backlog.waiting + waiting, self._backlog.reused + reused)

    def _tell_backlog(self) -> None:
        if self._backlog != self._backlog_told:
            self._backlog_told = self._backlog
            self._run.publish(replace(self._backlog))

    # Questions

    async def _relay(self, agent_id: str, question: str, schema: Any, key: str | None) -> QuestionOutcome:
        """Passes a child's question to the code's own parent or to the person, as code cannot answer."""
        tool = ASK_PARENT if self._run.link else ASK_USER
        text = f"From {agent_id}: {question}"
        if schema:
            text += f"\n\nAnswer with JSON that fits this schema: {encode(schema).decode()}"
        # Within the asker's own call, it closes with the asker even if no process is there to withdraw it.
        asker = self._run.transcript.history.children.get(agent_id)
        order = self._order._replace(within=(asker and asker.call_id) or self._order.within)
        answer = (await self._call(tool, {"question": text}, order, key and f"{key} {text}")).ended.result
        if answer.is_error:
            return QuestionOutcome("cancel", reason="nobody above you could answer")
        if schema is None:
            return QuestionOutcome("accept", {"answer": answer.content})
        checked = AnswerFormat(schema, 0).check(RunResult("completed", answer.content))
        return QuestionOutcome("cancel" if checked.detail else "accept", checked.output, checked.detail)


def _result_of(ended: r.CallEnded, kind: Kind) -> RunResult:
    if ended.child is None:
        return RunResult("failed", reason="refused", detail=ended.result.content)
    result = replace(ended.child, text=ended.result.content)
    return kind.answer_format.check(result) if kind.answer_format else result


def _check_prompt(prompt: object) -> None:
    if not check_prompt(prompt, "a prompt").strip():
        raise ValueError("a prompt must not be blank")


def _check_map(prompts: object, limit: object) -> None:
    if isinstance(prompts, str) or not isinstance(prompts, Iterable | AsyncIterable):
        raise TypeError(f"prompts must be a list or an iterable of texts, not {type(prompts).__name__}")
    if limit is not None:
        check_count(limit, "limit")
    for prompt in prompts if isinstance(prompts, list | tuple) else ():
        _check_prompt(prompt)


async def _each(prompts: Iterable[str] | AsyncIterable[str]) -> AsyncIterator[str]:
    if isinstance(prompts, AsyncIterable):
        async for prompt in prompts:
            yield prompt
    else:
        for prompt in prompts:
            yield prompt
