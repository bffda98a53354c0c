"""`Run`: the handle on one pass of an agent over a conversation."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from retinue.protocol import (
    AnyEvent,
    Event,
    QuestionOutcome,
    RunEnded,
    RunResult,
    Spent,
)
from retinue.protocol.records import RunOpened
from retinue.runs.budget import Budget
from retinue.runs.bus import CompletionBus
from retinue.runs.life import Life
from retinue.runs.subscription import EventIterator, Feed, Subscription
from retinue.system.future import Future, call_on, resolved
from retinue.system.system import System
from retinue.transcript.session import Session

BUFFER = 65_536


class Run(Life):
    """Made by `AgentLoop.run` or `Run.start`. Every method may be called from any thread."""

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
        takes_run = any(
            parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
            for parameter in inspect.signature(function).parameters.values()
        )

        async def body(run: Run) -> RunResult:
            run._record(RunOpened(run_id=run.id))
            answer = await (function(run) if takes_run else function())
            result = (
                answer
                if isinstance(answer, RunResult)
                else RunResult("completed", "" if answer is None else answer)
            )
            _require(result.text, str, "a run's text")
            _require(result.spent, Spent | None, "a run's spent")
            if result.outcome not in ("completed", "failed", "cancelled"):
                raise ValueError(f"a run's outcome cannot be {result.outcome!r}")
            return result

        return cls(body, system, session, bus, budget)

    @property
    def id(self) -> str:
        return self._stream.run_id

    @property
    def result(self) -> Future[RunResult]:
        """Resolves when the answer is known. It never raises."""
        return self._result

    @property
    def drained(self) -> Future[None]:
        """Resolves when nothing that the run started is still working, wedged children aside."""
        return self._drained

    @property
    def spent(self) -> Spent | None:
        """So far, descendants included."""
        return self._ledger.spent

    @property
    def exhausted(self) -> str | None:
        """Which cap, of this run or an ancestor, has been reached. No model request should start then."""
        return self._ledger.exhausted()

    @property
    def parent(self) -> "Run | None":
        return self._link.parent if self._link else None

    @property
    def agent_id(self) -> str | None:
        return self._link.agent_id if self._link else None

    @property
    def agent_type(self) -> str | None:
        return self._link.agent_type if self._link else None

    @property
    def session(self) -> Session | None:
        return self._session

    @property
    def bus(self) -> CompletionBus | None:
        return self._bus

    def events(self, *, buffer: int = BUFFER) -> AsyncIterator[AnyEvent]:
        """The events up to the terminal one. A reader more than `buffer` behind is told what it missed."""
        feed = Feed(buffer)
        self._add_feed(feed)
        return EventIterator(feed)

    def subscribe(self, callback: Callable[[AnyEvent], object], *, buffer: int = BUFFER) -> Subscription:
        """Call a plain function with each event, in order, on another thread."""
        if inspect.iscoroutinefunction(callback):
            raise TypeError(
                "subscribe takes a plain function; in a coroutine, use `async for ... in run.events()`"
            )
        feed = Feed(buffer)
        subscription = Subscription(feed, callback, self._loop)
        self._add_feed(feed)
        return subscription

    def emit(self, event: AnyEvent) -> bool:
        """False once the run is over."""
        _require(event, Event, "an event")
        if type(event) is RunEnded:
            raise ValueError("a run emits its own terminal event")
        return not self._over and call_on(self._loop, self._publish, event)

    def add_spend(self, spent: Spent) -> bool:
        """Charge the run and its ancestors. False once the run is over."""
        _require(spent, Spent, "spend")
        return not self._over and call_on(self._loop, self._charge, spent, True)

    def steer(self, message: str) -> bool:
        """Add a user's message before the next request. False if the run can no longer take one."""
        _require(message, str, "a steering message")
        if not self._steerable:
            return False
        self._steering.append(message)
        if not self._steerable:  # it closed just now, on its own thread: one of us has the message
            try:
                self._steering.remove(message)
            except ValueError:
                return True
            return False
        call_on(self._loop, self._rouse)
        return True

    def ask_parent(self, message: str, schema: dict[str, Any] | None = None) -> Future[QuestionOutcome]:
        """Put a question to the parent's model, as `Subagents.post_question` does."""
        if self._link is None:
            return resolved(QuestionOutcome("cancel", reason="this run has no parent"))
        return self._link.ask(message, schema)

    def cancel(self) -> None:
        """Stop the run and its descendants. After the result, stop what is still working."""
        self._stopping = True
        call_on(self._loop, self._stop)


def _require(value: object, kind: Any, what: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be {getattr(kind, '__name__', kind)}, not {type(value).__name__}")
