"""`Run`: the handle on one pass of an agent over a conversation."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import Any

from retinue.protocol import (
    AnyEvent,
    Attachment,
    Event,
    QuestionOutcome,
    RunEnded,
    RunResult,
    Spent,
    ToolResult,
)
from retinue.protocol.limits import check_prompt
from retinue.protocol.records import RunOpened
from retinue.runs.budget import Budget
from retinue.runs.bus import CompletionBus
from retinue.runs.calls import CALL_ID, start_run
from retinue.runs.core import Body, RunCore, current_core
from retinue.runs.parts import Workflow
from retinue.runs.stream import Listener, Stream
from retinue.runs.subscription import EventIterator, Feed, Subscription, listen_on
from retinue.stores.base import TranscriptError
from retinue.system.future import Future, call_and_wait, call_on, resolved
from retinue.system.handle import Handle, core_of, handle_on
from retinue.system.system import System
from retinue.transcript.session import Session

BUFFER = 65_536
_LOOP_PATIENCE = 1.0


class Run(Handle[RunCore]):
    """One pass of an agent over a conversation. Every method may be called from any thread."""

    __slots__ = ()

    @classmethod
    def start(
        cls,
        function: Callable[..., Awaitable[str | RunResult | None]],
        *,
        system: System | None = None,
        session: Session | None = None,
        bus: CompletionBus | None = None,
        budget: Budget | None = None,
    ) -> "Run":
        """Run an async function, which takes the run or nothing, and returns text or a `RunResult`."""
        core = RunCore(core_of(system), core_of(session), core_of(bus), budget)
        start_run(core, function_body(function))
        return run_of(core)

    @property
    def id(self) -> str:
        return self._core.stream.run_id

    @property
    def result(self) -> Future[RunResult]:
        """Resolves when the answer is known. It never raises."""
        return self._core.result

    @property
    def drained(self) -> Future[None]:
        """Resolves when nothing that the run started is still working, wedged children aside."""
        return self._core.drained

    @property
    def spent(self) -> Spent | None:
        """This is its tree's spend so far. What comes after the result is reported by a later run."""
        return self.result.get().spent if self.result.done() else self._core.unreported

    @property
    def exhausted(self) -> str | None:
        """This names the cap of this run or an ancestor that is reached. No request should start then."""
        return self._core.ledger.exhausted()

    @property
    def parent(self) -> "Run | None":
        return run_of(parent) if (parent := self._core.parent) else None

    @property
    def agent_id(self) -> str | None:
        return self._core.link.agent_id if self._core.link else None

    @property
    def agent_type(self) -> str | None:
        return self._core.link.agent_type if self._core.link else None

    @property
    def session(self) -> Session | None:
        return handle_on(self._core.transcript, Session) if self._core.is_stored else None

    @property
    def bus(self) -> CompletionBus | None:
        return handle_on(self._core.bus, CompletionBus) if self._core.bus else None

    @property
    def deps(self) -> Any:
        """This is what the application gave its conversation as `deps`."""
        return self._core.shared.deps

    @property
    def conversation_id(self) -> str | None:
        """This is the id of its conversation in a `Host`."""
        approvals = self._core.shared.approvals
        return approvals.conversation_id if approvals else None

    @property
    def owner(self) -> str | None:
        """This is the owner of its conversation in a `Host`."""
        approvals = self._core.shared.approvals
        return approvals.owner if approvals else None

    @property
    def call_key(self) -> str | None:
        """In a tool, this is a key for the call, which is the same after a restart."""
        return self._core.transcript.history.call_key(CALL_ID.get())

    def events(self, *, buffer: int = BUFFER) -> AsyncIterator[AnyEvent]:
        """Read the events up to the terminal one. A reader over `buffer` behind is told what it missed."""
        return EventIterator(Feed(buffer, *self._source()))

    def subscribe(self, callback: Callable[[AnyEvent], object], *, buffer: int = BUFFER) -> Subscription:
        """Call a plain function with each event, in order, on another thread."""
        if inspect.iscoroutinefunction(callback):
            raise TypeError(
                "subscribe takes a plain function; in a coroutine, use `async for ... in run.events()`"
            )
        return Subscription(Feed(buffer, *self._source()), callback)

    def _source(self) -> tuple[asyncio.AbstractEventLoop, Stream]:
        return self._core.loop, self._core.stream

    def emit(self, event: AnyEvent) -> bool:
        """Publish an event of the application's own. Gives False once the run is over."""
        _require(event, Event, "an event")
        if type(event) is RunEnded:
            raise ValueError("a run emits its own terminal event")
        return not self._core.over and call_on(self._core.loop, self._core.publish, event)

    def add_spend(self, spent: Spent) -> bool:
        """Charge the run and its ancestors. Gives False once the run is over."""
        _require(spent, Spent, "spend")
        return not self._core.over and call_on(self._core.loop, self._core.charge, spent, True)

    def steer(self, message: str) -> bool:
        """Add a user's message before the next request. Gives False if the run can no longer take one."""
        check_prompt(message, "a steering message")
        try:
            return call_and_wait(self._core.loop, lambda: self._core.post(message), _LOOP_PATIENCE)
        except TimeoutError:  # the loop may be waiting for this very thread, and has the message queued
            return self._core.rounds is not None

    def ask_parent(self, message: str, schema: dict[str, Any] | None = None) -> Future[QuestionOutcome]:
        """Put a question to the parent's model, as `Subagents.post_question` does."""
        if self._core.link is None:
            return resolved(QuestionOutcome("cancel", reason="this run has no parent"))
        return self._core.link.ask(message, schema)

    async def delegate(
        self,
        type: str,
        prompt: str,
        *,
        key: str | None = None,
        output: Any = None,
        attachments: Sequence[Attachment] = (),
    ) -> RunResult:
        """Start a child from a `Host`'s coded agent or tool, and wait for its result.

        After a restart the same call finds that child again, by `key` or else by its content.
        """
        return await self._workflow().delegate(type, prompt, key, output, attachments)

    async def map(
        self,
        type: str,
        prompts: Iterable[str] | AsyncIterable[str],
        *,
        limit: int | None = None,
        output: Any = None,
    ) -> list[RunResult]:
        """Delegate each prompt, `limit` at a time, by default `max_live`. The results are in order."""
        return await self._workflow().map(type, prompts, limit, output)

    async def call(self, tool: str, /, **arguments: Any) -> ToolResult:
        """Call one of the agent's tools, under its rules and hooks. A restart does not repeat the call."""
        return await self._workflow().call(tool, arguments)

    def _workflow(self) -> Workflow:
        core = self._core
        if core.rounds is None or core is not current_core():
            raise RuntimeError("delegate, map and call work only in a Host's run, from its own code or tools")
        return core.rounds.workflow()

    def cancel(self) -> None:
        """Stop the run and its descendants. After the result, stop what is still working."""
        self._core.cancel_scope.stop()
        call_on(self._core.loop, self._core.stop)


def listen_to(run: Run, listener: Listener) -> None:
    """Has `listener` called with each of a run's events as it is made, on the run's loop."""
    listen_on(*run._source(), listener)  # noqa: SLF001


def function_body(function: Callable[..., Awaitable[str | RunResult | None]]) -> Body:
    takes_run = any(
        parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        for parameter in inspect.signature(function).parameters.values()
    )

    async def body(core: RunCore) -> RunResult:
        run = run_of(core)
        core.stream.begin()
        if core.is_stored:
            await core.transcript.open()
            core.record(RunOpened(run_id=run.id, call_id=core.link.call_id if core.link else None))
        if core.parent:  # it may have effects, so its parent's record of it is stored first
            with contextlib.suppress(TranscriptError):
                await core.parent.save()
        answer = await (function(run) if takes_run else function())
        await asyncio.sleep(0)  # what its threads have reported may still be queued on the loop
        return checked_result(answer)

    return body


def checked_result(answer: str | RunResult | None) -> RunResult:
    """Checks what an application's function has returned, and makes a result of it."""
    result = (
        answer if isinstance(answer, RunResult) else RunResult("completed", "" if answer is None else answer)
    )
    _require(result.text, str, "a run's text")
    _require(result.spent, Spent | None, "a run's spent")
    if result.outcome not in ("completed", "failed", "cancelled"):
        raise ValueError(f"a run's outcome cannot be {result.outcome!r}")
    return result


def run_of(core: RunCore) -> Run:
    run = handle_on(core, Run)
    core.pin(run)
    return run


def _require(value: object, kind: Any, what: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be {getattr(kind, '__name__', kind)}, not {type(value).__name__}")
