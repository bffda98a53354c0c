"""The life of a run, from its first step until it has drained. Used on the run's own loop.

working    its body runs                    `finish`                   > over
over       its end is being stored          the store has it           > answered
answered   its result is out                nothing of it still works  > drained
"""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextvars import Context, ContextVar
from typing import Any, NoReturn

from loguru import logger
from msgspec.structs import replace

from retinue.protocol import (
    AnyEvent,
    Denial,
    Log,
    RunEnded,
    RunResult,
    Spent,
    StateChanged,
    ToolStarted,
    Usage,
)
from retinue.protocol import records as r
from retinue.protocol.spend import spent_beyond
from retinue.protocol.text import describe
from retinue.runs.activity import Strand
from retinue.runs.budget import Budget, Ledger
from retinue.runs.bus import BusCore
from retinue.runs.cancel_scope import BLOCKED, CANCEL, SUSPENDED, CancelScope, Stop
from retinue.runs.countdown import Countdown
from retinue.runs.gate import Gate, Nested
from retinue.runs.link import Link
from retinue.runs.parts import Rounds, RunScope, Shared
from retinue.runs.results import stopped_by, terminal_of, unsaved
from retinue.runs.stream import Stream
from retinue.runs.working_time import WorkingTime
from retinue.stores.base import TranscriptError
from retinue.system.core import SystemCore
from retinue.system.future import Future, Promise, call_on, running_loop, start_task
from retinue.system.world import world_of
from retinue.transcript.run_state import with_denial
from retinue.transcript.transcript import Transcript

CANCELLED = RunResult("cancelled")
_NEW_STEPS = (r.MessageAdded, r.PromptOpened, r.CallDeferred, r.CallSetAside, r.Paused)
_STORE_GRACE = 2.0  # how long the result of a run that did not complete waits for its last records

Body = Callable[["RunCore"], Awaitable[RunResult]]


class RunCore:
    """This is the state behind a `Run`. If another run's tool started it, that run is its `caller`.

    A child's records go to the store in order with its parent's, so only a run with a `_writer` of its own
    waits for them.
    """

    __slots__ = (
        "_began", "_delivered_stop", "_leftovers", "_pinned", "_suspended", "_task", "_writer", "bus",
        "caller", "cancel_scope", "clock", "denials", "drained", "ended_at", "gate", "handle",
        "has_told_cancel", "holds", "hooks", "idle", "is_catching_up", "ledger", "link", "loop", "on_cancel",
        "on_ending", "over", "parent", "repeats_result", "reported", "result", "rounds", "scopes", "shared",
        "strand", "stream", "system", "transcript", "working_time",
    )  # fmt: skip

    def __init__(
        self,
        system: SystemCore | None = None,
        transcript: Transcript | None = None,
        bus: BusCore | None = None,
        budget: Budget | None = None,
        *,
        gate: Gate | None = None,
        hooks: tuple[Any, ...] = (),
        shared: Shared | None = None,
    ) -> None:
        system = system or (bus.system if bus else None)
        loop = system.port.loop if system else running_loop()
        if loop is None:
            raise RuntimeError("no event loop is running here: pass system=, from `with System() as system`")
        place = CURRENT.get()
        link = place if isinstance(place, Link) and not place.used else None
        self.loop, self.bus, self.gate, self.hooks = loop, bus, gate, hooks
        self.system: SystemCore | None = None
        self.link: Link[RunCore] | None = None
        self.parent: RunCore | None = None
        self.caller: RunCore | None = None
        self.handle: weakref.ref[Any] | None = None
        self.result: Promise[RunResult] = Promise(loop)
        self.drained: Promise[None] = Promise(loop)
        self.stream = Stream(world_of(loop).new_id("run"), keep_backlog=link is None)
        self.ledger, self.cancel_scope, self.clock = Ledger(), CancelScope(), Countdown(loop)
        self.idle = Countdown(loop)  # it runs while the run is parked on its bus
        self.rounds: Rounds | None = None  # while an agent loop is its body
        self.scopes: tuple[RunScope, ...] = ()
        self.denials: tuple[Denial, ...] = ()
        # It sees the terminal event before that is stored.
        self.on_ending: Callable[[RunEnded], object] | None = None
        # A host marks the unread messages as cancelled, so that later ones are left to the next run.
        self.on_cancel: Callable[[RunCore], object] | None = None
        self.over = self._delivered_stop = self.has_told_cancel = False
        self.is_catching_up = False  # it has been resumed, and has done nothing new yet
        self.repeats_result = False  # it had ended, and only gives its result again
        self.reported: Spent | None = None  # by its results from before it was resumed
        self.strand: Strand | None = None
        self.working_time: WorkingTime | None = None
        self.transcript, self._began, self.holds = transcript or Transcript(), loop.time(), 0
        self._writer, self.ended_at = self.transcript.writer, 0.0
        self._task: asyncio.Task[None] | None = None
        self._leftovers: tuple[asyncio.Future[Any], ...] = ()
        self._pinned: object = None
        self._suspended: r.RunSuspended | None = None
        self.shared: Shared = shared or (link.parent.shared if link and link.parent else Shared())
        if budget:
            self.ledger.limit_to(budget)
        if link:
            self.attach(link)
        if system:
            self.join(system)

    @classmethod
    def stand_in(cls, system: SystemCore | None = None, shared: Shared | None = None) -> "RunCore":
        """Makes an ended run to stand for one that was never made, or that another process has."""
        run = Context().run(cls, system, shared=shared)
        run.over = True
        if system:
            system.disown(run)
        return run

    # Its place among others

    def lineage(self) -> Iterator["RunCore"]:
        """Gives this run, and then each run above it that waits for it."""
        run: RunCore | None = self
        while run is not None:
            yield run
            run = run.parent or run.caller

    def attach(self, link: Link["RunCore"]) -> None:
        self.link, link.run, link.used = link, self, True
        self.parent, self.cancel_scope.parent = link.parent, link.cancel_scope
        if parent := link.parent:
            self.stream.attach(parent.stream, link)
            self.ledger.parent = parent.ledger
            if self.shared is not parent.shared:
                self.shared = self.shared.under(parent.shared)
            if self._writer is parent.transcript.writer:
                self._writer = None
            if parent.hooks:
                self.hooks = (*parent.hooks, *(own for own in self.hooks if own not in parent.hooks))
            if parent.gate:
                self.gate = Nested(self.gate, parent.gate) if self.gate else parent.gate
            if self.ledger.spent:
                parent.ledger.charge(self.ledger.spent)

    def detach(self) -> None:
        self.link = self.parent = self.caller = None
        self.stream.parent = self.ledger.parent = self.cancel_scope.parent = None
        self._writer = self.transcript.writer

    def join(self, system: SystemCore) -> None:
        if self.system is None and not self.drained.done():
            self.system = system
            system.own(self)

    def pin(self, handle: object) -> None:
        """Keeps the handle alive until the run has drained, since the application may key a table on it."""
        if not self.drained.done():
            self._pinned = handle

    # Events, spend and records

    @property
    def is_stored(self) -> bool:
        return self.transcript.writer is not None

    @property
    def unreported(self) -> Spent | None:
        return spent_beyond(self.ledger.spent, self.reported) if self.reported else self.ledger.spent

    def publish(self, event: AnyEvent, again: bool = False) -> None:
        """Tells the listeners of an event. One that comes `again` after a restart is not stored twice."""
        if not self.over:
            self.stream.publish(event, again or (self.is_catching_up and _retraces(event)))

    def note_wait_is_over(self) -> None:
        """Publishes the end of a wait that ended while the run was asleep or suspended."""
        if self.is_catching_up:
            self.publish(StateChanged("working"))

    def charge(self, spent: Spent, record: bool) -> None:
        """Adds spend to the ledger. A suspended tree records nothing, so it drops it, as a crash would."""
        if not (self.over or self.cancel_scope.suspension):
            self.ledger.charge(spent)
            self.stream.publish(Usage(spent))
            writer, run = self.transcript.writer, self
            while above := run.parent or run.caller:  # a store counts it once, for the outermost conversation
                writer, run = above.transcript.writer or writer, above
            if writer:
                writer.charge(spent)
            if record:
                self.record(r.SpendAdded(spent=spent))

    def record(self, payload: r.Payload) -> None:
        """Adds a record, unless the tree is suspended, which leaves its logs as a crash would."""
        if self.cancel_scope.suspension is None:
            self.transcript.record(payload)
            if self.is_catching_up and isinstance(payload, _NEW_STEPS):
                self.is_catching_up = False

    def post(self, text: str, urgent: bool = False) -> bool:
        return self.rounds is not None and self.rounds.post(text, urgent)

    def note_denial(self, denial: Denial, call_id: str | None = None, result: str = "") -> None:
        """Lists a call once, though a sleep or a restart has it refused again with the rest of its batch."""
        if (call := self.transcript.history.open_call(call_id)) and call.denied:
            return
        own = r.CallDenied(denial=denial, call_id=call_id, result=result)
        for run in self.lineage():
            run.denials = with_denial(run.denials, denial)
            run.record(own if run is self else r.CallDenied(denial=denial))

    async def save(self) -> None:
        """Waits until the store has all records so far: its own, or else its nearest ancestor's."""
        run = self
        while (writer := run.transcript.writer) is None and run.parent:
            run = run.parent
        try:
            while writer and (saving := writer.saved()):
                await saving
                if writer.holds_claim:
                    return
        except TranscriptError:
            if run is self:  # an ancestor fails by it at its own next step
                raise

    # From the first step to the result

    def start(self, body: Body) -> None:
        """Starts the run's task. Any thread may call it."""
        if (self.system and self.system.closing) or not call_on(self.loop, self._begin, body):
            self._finish(
                RunResult("failed", reason="shutdown", detail="the system is shutting down"), wait=False
            )

    def _begin(self, body: Body) -> None:
        start_task(self._live(body), self.loop).add_done_callback(self._cancelled_unstarted)

    def _cancelled_unstarted(self, _: object) -> None:
        self._finish(CANCELLED)

    async def _live(self, body: Body) -> None:
        self._task = task = asyncio.current_task()
        assert task is not None
        task.remove_done_callback(self._cancelled_unstarted)
        CURRENT.set(self)
        if self._writer:
            self._writer.on_trouble = self.suspend
        if activity := self.shared.activity:
            self.strand = Strand(activity)
        if self.bus:
            self.bus.keep_in(self.transcript)
        if self.ledger.budget:
            self.start_clock()
        result = CANCELLED
        try:
            if not self.cancel_scope.stopped:
                result = await body(self)
        except asyncio.CancelledError:
            pass
        except (Exception, SystemExit) as error:
            logger.exception("A run failed")
            result = RunResult("failed", reason="error", detail=describe(error))
        finally:
            self._finish(result)

    def start_clock(self, worked: float | None = None) -> None:
        """Applies the budget's `max_seconds`. `worked` is its working time from before a restart."""
        if (most := self.ledger.budget and self.ledger.budget.max_seconds) or self.working_time:
            if self.working_time is None:
                is_root = not (self.parent and self.parent.shared is self.shared)
                clock = self.shared.activity.clock if is_root and self.shared.activity else self.clock
                self.working_time = WorkingTime(clock, self._record_worked, self.stop)
            self.working_time.limit_to(most or None, worked)

    def record_working_time(self) -> None:
        if self.working_time:
            self._record_worked(self.working_time.seconds)

    def _record_worked(self, seconds: float) -> None:
        run = self.transcript.history.open_run
        if self.is_stored and run and run.opened.run_id == self.stream.run_id and seconds > run.worked:
            self.record(r.Worked(seconds=seconds))

    def turn_back(self, cause: Stop) -> NoReturn:
        """Stops the run from inside its own first step, before it has done anything."""
        self.cancel_scope.stop(cause)
        raise asyncio.CancelledError

    def stop(self, cause: Stop = CANCEL, again: bool = False) -> None:
        """Cancels the run, or after its result what still works. Only with `again` is a stop repeated."""
        self.cancel_scope.stop(cause)
        if self._delivered_stop and not again:
            return
        self._delivered_stop = True
        if not self.over:
            self._tell_of_cancel()
            for scope in self.scopes:
                scope.stop()
            self._leave_bus()
        for task in (self._task, *self._leftovers):
            if task:
                task.cancel()

    @property
    def has_untold_cancel(self) -> bool:
        """Another thread marks a run as cancelled at once, and its `stop` reaches the loop only later."""
        return self.on_cancel is not None and not self.has_told_cancel and self.cancel_scope.cause == CANCEL

    def _tell_of_cancel(self) -> None:
        if self.on_cancel and self.has_untold_cancel:
            self.has_told_cancel = True
            self.on_cancel(self)

    def suspend(self, trouble: str | None = None) -> None:
        """With `trouble` in the store, this may never be stored, so the resumed run reports the spend."""
        if not (self.over or self.cancel_scope.stopped):
            if self.rounds:
                self.rounds.keep_prompt()
            if self.transcript.loaded and self.transcript.history.open_run:
                self.record_working_time()
                spent = (None if trouble else self.ledger.spent) or self.transcript.history.open_run.reported
                self._suspended = r.RunSuspended(detail=trouble, spent=spent)
            self.stop(Stop(SUSPENDED, trouble))

    def wind_down(self, grace: float, *, only_for_threads: bool = False) -> None:
        """Starts nothing new, and suspends once what is in flight has finished, or after `grace` seconds."""
        shared = self.shared

        def suspend_if_idle() -> None:
            if grace <= 0 or not (shared.on_threads if only_for_threads else shared.busy):
                self.suspend()

        shared.on_idle = suspend_if_idle
        suspend_if_idle()
        if not self.cancel_scope.stopped:
            timer = self.loop.call_later(grace, self.suspend, context=Context())
            self.result.add_done_callback(lambda _: timer.cancel())

    def _leave_bus(self) -> None:
        if self.bus:
            self.bus.leave(is_suspended=self.cancel_scope.suspension is not None)
            for scope in self.scopes:
                scope.leave_bus()

    def _finish(self, result: RunResult, wait: bool = True) -> None:
        if self.over:
            return
        self._tell_of_cancel()
        if result.spent and (unreported := spent_beyond(result.spent, self.ledger.spent)):
            self.charge(unreported, record=True)
        if self.rounds:
            self.rounds.leave()
        result = self._concluded(result)
        self._record_end(result)
        self.over = True
        self.ended_at = self.loop.time()
        self._task = self.rounds = self.on_cancel = None
        if self.working_time:
            self.working_time.limit_to(None)
        if self.strand:
            self.strand.end()
        if not self._delivered_stop and (result.outcome != "completed" or self.scopes):
            self._leave_bus()
        if self.bus:  # a run that never began leaves the last one open
            self.bus.take_on_operations()
        self.cancel_scope.stop()
        scopes, self.scopes = self.scopes, ()
        for scope in scopes:
            scope.close()
        if self.on_ending:
            self.stream.begin()
            self.on_ending(replace(terminal_of(result), run_id=self.stream.run_id, seq=self.stream.seq + 1))
        saving = self._saving() if wait and self._writer else None
        if saving is None:
            self._answer(result)
            return
        saving.add_done_callback(lambda _: self._answer(self._as_stored(result, saving)))
        if result.outcome != "completed":
            timer = self.loop.call_later(_STORE_GRACE, self._answer, result, context=Context())
            saving.add_done_callback(lambda _: timer.cancel())

    def _concluded(self, result: RunResult) -> RunResult:
        cause = self.cancel_scope.suspension or self.cancel_scope.cause
        result = stopped_by(cause, result) if cause else result
        # No record may say that such a result has reported the spend, so the run that goes on reports it.
        leaves_spend = cause and (cause.reason == BLOCKED or (cause.reason == SUSPENDED and cause.detail))
        spent = None if leaves_spend else self.unreported
        seconds, parked = self.loop.time() - self._began, self.clock.paused
        return replace(result, spent=spent, seconds=seconds, parked_seconds=parked, denials=self.denials)

    def _record_end(self, result: RunResult) -> None:
        if self._suspended:  # only now, so that no crash parts it from the event that reports its spend
            self.transcript.record(self._suspended)
        run, is_cancelled = self.transcript.history.open_run, result.outcome == "cancelled"
        if run is None or run.opened.run_id != self.stream.run_id:
            return
        end = r.RunClosed(
            outcome=result.outcome,
            reason=result.reason,
            detail=result.detail,
            spent=self.ledger.spent,
            text=result.text if run.text != result.text and not is_cancelled else None,
            reviewed=bool(self.link and self.link.reviewed),
        )
        self.record(end)

    def _saving(self) -> Future[None] | None:
        writer = self._writer
        return writer.saved() if writer and not writer.is_saved and running_loop() is self.loop else None

    def _as_stored(self, result: RunResult, saving: Future[None]) -> RunResult:
        try:
            saving.get()
        except TranscriptError as error:
            kinds = dict.fromkeys(record.type for record in self.transcript.unsaved())
            message = f"These records were not written: {', '.join(kinds)}. {describe(error)}"
            logger.error("{}", message)
            if not self.result.done():
                self.stream.publish(Log("error", message))
            return unsaved(result, self.transcript, error)
        return result

    def _answer(self, result: RunResult) -> None:
        if not self.result.done():
            self.stream.close(terminal_of(result), again=self.repeats_result)
            self.result.resolve(result)
            if not self.holds:
                self._drain_once_stored()

    # Draining

    @property
    def is_working(self) -> bool:
        return not self.result.done() or self.holds > 0

    def hold(self) -> None:
        self.holds += 1

    def release(self) -> None:
        self.holds -= 1
        if not self.is_working:
            self._drain_once_stored()

    def hold_until(self, future: Future[Any]) -> None:
        self.hold()
        future.add_done_callback(lambda _: call_on(self.loop, self.release))

    def hold_task(self, task: "asyncio.Future[Any]") -> None:
        """Keeps the run from draining until a task that it no longer waits for has ended."""

        def ended(_: object) -> None:
            self._leftovers = tuple(other for other in self._leftovers if other is not task)
            self.release()

        self.hold()
        self._leftovers += (task,)
        task.add_done_callback(ended)

    def _drain_once_stored(self) -> None:
        # A stopped child's end is recorded after its parent's result, so there may be more to store.
        if self._writer and (saving := self._saving()):
            saving.add_done_callback(self._drain)
        else:
            self._drain()

    def _drain(self, _: object = None) -> None:
        if self.system:
            self.system.disown(self)
        self.drained.resolve(None)
        self._pinned = None
        if (writer := self.transcript.writer) and writer.on_trouble == self.suspend:
            writer.on_trouble = None

    # The system's end

    def shut_down(self) -> None:
        self.stop()

    def abort(self) -> list[str]:
        busy = not self.drained.done()
        result = RunResult("cancelled", reason="shutdown", detail="the system shut down before the run ended")
        self._finish(result, wait=False)
        self._answer(result)
        self._drain()
        return [self.link.agent_id if self.link else self.stream.run_id] if busy else []


def _retraces(event: AnyEvent) -> bool:
    """Whether a resumed run tells this on its way to where it had been."""
    if isinstance(event, StateChanged):
        return event.state == "waiting"
    return isinstance(event, ToolStarted) or (isinstance(event, Log) and event.level == "warning")


# Inside `spawn` this holds the link to the parent, which the first run made there takes.
CURRENT: ContextVar[RunCore | Link[RunCore] | None] = ContextVar("retinue_run", default=None)


def current_core() -> RunCore | None:
    current = CURRENT.get()
    return current.parent if isinstance(current, Link) else current
