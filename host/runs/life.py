"""The life of a run, from its first step until it has drained.

These members are for the rest of the package, and are used on the run's own loop.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Protocol, cast

from loguru import logger

from retinue.protocol import (
    AnyEvent,
    Log,
    RunEnded,
    RunResult,
    Spent,
    Usage,
)
from retinue.protocol import messages as m
from retinue.protocol.records import Payload, RunClosed, SpendAdded
from retinue.protocol.spend import spent_beyond
from retinue.protocol.text import describe
from retinue.runs.budget import Budget, Ledger
from retinue.runs.bus import CompletionBus
from retinue.runs.context import CURRENT
from retinue.runs.countdown import Countdown
from retinue.runs.gate import Gate, Nested
from retinue.runs.link import Link
from retinue.runs.stream import STARTED, Stream
from retinue.runs.subscription import Feed
from retinue.system.future import Future, Promise, call_on
from retinue.system.system import System
from retinue.system.world import world_of
from retinue.transcript.session import Session

if TYPE_CHECKING:
    from retinue.runs.run import Run

CANCELLED = RunResult("cancelled")


class RunScope(Protocol):
    """This run's use of one pool of children."""

    def stop(self) -> None: ...
    def close(self) -> None: ...
    def turn_ended(self) -> None: ...


class Life:
    """Every instance is a `Run`, which adds the public members."""

    __slots__ = (
        "__weakref__", "_answers", "_began", "_bus", "_clock", "_drained", "_failure", "_gate", "_holds",
        "_ledger", "_leftovers", "_link", "_loop", "_over", "_result", "_scopes", "_session", "_signalled",
        "_steerable", "_steering", "_stopping", "_stream", "_system", "_task", "_wake",
    )  # fmt: skip

    def __init__(
        self,
        body: Callable[["Run"], Awaitable[RunResult]],
        system: System | None,
        session: Session | None,
        bus: CompletionBus | None,
        budget: Budget | None,
        gate: Gate | None = None,
        steering: list[str] | None = None,
    ) -> None:
        system = system or (bus._system if bus else None)
        loop = system.loop if system else asyncio._get_running_loop()
        if loop is None:
            raise RuntimeError("no event loop is running here: pass system=, from `with System() as system`")
        link = CURRENT.get()
        if not isinstance(link, Link) or link.used:
            link = None
        self._loop, self._session, self._bus, self._gate = loop, session, bus, gate
        self._system: System | None = None
        self._link: Link | None = None
        self._result: Promise[RunResult] = Promise(loop)
        self._drained: Promise[None] = Promise(loop)
        self._stream = Stream(world_of(loop).new_run_id(), keep_backlog=link is None)
        self._ledger = Ledger(budget)
        self._task: asyncio.Task[None] | None = None
        self._clock: Countdown | None = None
        self._began = loop.time()
        self._stopping = self._signalled = self._over = False
        self._failure: tuple[str, str] | None = None
        self._holds = 0
        self._leftovers: tuple[asyncio.Task[Any], ...] = ()
        self._scopes: tuple[RunScope, ...] = ()
        self._answers: dict[str, m.Verdict] | None = None  # children's answers by call, until they are stored
        self._steerable = steering is not None
        self._steering = steering if steering is not None else []
        self._wake: Callable[[], None] | None = None
        if link:
            self._attach(link)
            self._stopping = link.stopped
        if system:
            self._join(system)
        if (system and system._closing) or not call_on(loop, self._begin, body):
            self._finish(RunResult("failed", reason="shutdown", detail="the system is shutting down"))

    # Its place among others

    def _attach(self, link: Link) -> None:
        self._link, link.run, link.used = link, cast("Run", self), True
        if parent := link.parent:
            self._stream.attach(parent._stream, link)
            self._ledger.parent = parent._ledger
            if parent._gate:
                self._gate = Nested(self._gate, parent._gate) if self._gate else parent._gate
            if self._ledger.spent:
                parent._ledger.charge(self._ledger.spent)

    def _detach(self) -> None:
        self._link = self._stream.parent = self._ledger.parent = None

    def _join(self, system: System) -> None:
        if self._system is None and not self._drained.done():
            self._system = system
            system._own(self)

    def _is_stopped(self) -> bool:
        """Also true while a stop is still on its way down to this run."""
        run: Life | None = self
        while run is not None:
            if run._stopping or (run._link is not None and run._link.stopped):
                return True
            run = run._link.parent if run._link else None
        return False

    # Reporting

    def _add_feed(self, feed: Feed) -> None:
        if self._result.done() or not call_on(self._loop, self._stream.add, feed):
            self._stream.add(feed)

    def _publish(self, event: AnyEvent) -> None:
        if not self._over:
            self._stream.publish(event)

    def _charge(self, spent: Spent, record: bool) -> None:
        if not self._over:
            self._ledger.charge(spent)
            self._stream.publish(Usage(spent))
            if record and self._session:
                self._record(SpendAdded(spent=spent))

    def _record(self, payload: Payload) -> None:
        """A record that cannot be written is logged, and harms nothing."""
        if self._session:
            try:
                self._session._write(payload)
            except Exception as error:
                self._log_error(f"A {payload.TYPE} record was not written: {describe(error)}")

    def _log_error(self, message: str) -> None:
        logger.error("{}", message)
        self._publish(Log("error", message))

    def _rouse(self) -> None:
        if self._wake:
            self._wake()

    # From the first step to the result

    def _begin(self, body: Callable[["Run"], Awaitable[RunResult]]) -> None:
        task = self._loop.create_task(self._live(body))
        task.add_done_callback(self._cancelled_unstarted)

    def _cancelled_unstarted(self, _: object) -> None:
        self._finish(CANCELLED)

    async def _live(self, body: Callable[["Run"], Awaitable[RunResult]]) -> None:
        self._task = task = asyncio.current_task()
        assert task is not None
        task.remove_done_callback(self._cancelled_unstarted)
        run = cast("Run", self)
        CURRENT.set(run)
        if not self._stream.seq:
            self._stream.publish(STARTED)
        budget = self._ledger.budget
        if budget and budget.max_seconds:
            detail = f"it worked for {budget.max_seconds:g} s, which is the limit"
            self._clock = Countdown(self._loop, budget.max_seconds, lambda: self._fail("timeout", detail))
        result = CANCELLED
        try:
            if not self._stopping:
                result = await body(run)
        except asyncio.CancelledError:
            pass
        except (Exception, SystemExit) as error:
            logger.exception("A run failed")
            result = RunResult("failed", reason="error", detail=describe(error))
        finally:
            self._finish(result)

    def _fail(self, reason: str, detail: str) -> None:
        if not self._stopping:
            self._failure = (reason, detail)
            self._stop()

    def _stop(self, again: bool = False) -> None:
        self._stopping = True
        if self._signalled and not again:
            return
        self._signalled = True
        if not self._over:
            for scope in self._scopes:
                scope.stop()
            self._stop_waiting_on_bus()
        for task in (self._task, *self._leftovers):
            if task:
                task.cancel()

    def _stop_waiting_on_bus(self) -> None:
        if self._bus and self._bus._used:
            spare = tuple(operation for scope in self._bus._listeners for operation in scope.unheard)
            self._bus._system._port.send("bus", m.CloseAll(self._bus._id, spare))

    def _finish(self, result: RunResult) -> None:
        if self._over:
            return
        if result.spent and (unreported := spent_beyond(result.spent, self._ledger.spent)):
            self._charge(unreported, record=True)
        outcome, reason, detail = result.outcome, result.reason, result.detail
        if outcome == "cancelled" and self._failure:
            outcome, (reason, detail) = "failed", self._failure
        spent = self._ledger.spent
        if self._session:
            self._record(RunClosed(outcome=outcome, reason=reason, detail=detail, spent=spent))
        self._over = self._stopping = self._ledger.closed = True
        self._steerable, self._task, self._answers = False, None, None
        if self._clock:
            self._clock.cancel()
        if not self._signalled and (outcome != "completed" or self._scopes):
            self._stop_waiting_on_bus()
        scopes, self._scopes = self._scopes, ()
        for scope in scopes:
            scope.close()
        self._stream.close(RunEnded(outcome, result.text, reason, spent, detail))
        seconds = self._loop.time() - self._began
        self._result.resolve(
            RunResult(outcome, result.text, reason, spent, detail, result.tool_uses, seconds)
        )
        self._drain_if_idle()

    # Draining

    def _hold(self) -> None:
        self._holds += 1

    def _release(self) -> None:
        self._holds -= 1
        self._drain_if_idle()

    def _hold_until(self, future: Future[Any]) -> None:
        self._hold()
        future.add_done_callback(lambda _: call_on(self._loop, self._release))

    def _hold_task(self, task: "asyncio.Task[Any]") -> None:
        """The run answers for a task that it no longer waits for."""

        def ended(_: object) -> None:
            self._leftovers = tuple(other for other in self._leftovers if other is not task)
            self._release()

        self._hold()
        self._leftovers += (task,)
        task.add_done_callback(ended)

    def _drain_if_idle(self) -> None:
        if self._holds <= 0 and self._result.done():
            if self._system:
                self._system._disown(self)
            self._drained.resolve(None)

    # The system's end

    def _shut_down(self) -> None:
        self._stop()

    def _abort(self) -> list[str]:
        busy = not self._drained.done()
        self._finish(
            RunResult("cancelled", reason="shutdown", detail="the system shut down before the run ended")
        )
        self._drained.resolve(None)
        return [self._link.agent_id if self._link else self._stream.run_id] if busy else []
