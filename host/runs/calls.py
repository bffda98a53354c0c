"""A batch of tool calls in progress, as the code that runs inside it sees it."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from contextvars import ContextVar

from msgspec import Struct

from retinue.protocol import Spent, ToolCall
from retinue.protocol import records as r
from retinue.protocol.names import DELEGATING
from retinue.runs.activity import Strand
from retinue.runs.cancel_scope import CancelScope
from retinue.runs.core import CURRENT, Body, RunCore
from retinue.runs.countdown import Countdown
from retinue.runs.parts import Order, Workflow
from retinue.system.future import call_on, release
from retinue.transcript.run_state import OpenCall


class LimitReached(Exception):
    """Ends the run as failed, with `text` as its last words."""

    def __init__(self, reason: str, detail: str, text: str = "") -> None:
        super().__init__(detail)
        self.reason, self.text = reason, text


def check_not_stopped(run: RunCore) -> None:
    if run.cancel_scope.stopped:
        raise asyncio.CancelledError


def check_may_go_on(run: RunCore) -> None:
    check_not_stopped(run)
    if cap := run.ledger.exhausted():
        raise LimitReached("budget-exhausted", cap)


async def halt_if_winding_down(run: RunCore) -> None:
    """Never returns in a tree that is about to be suspended, so that nothing new starts there."""
    if run.shared.on_idle and not run.cancel_scope.stopped:  # a stopped run gets no second cancel to end this
        await run.loop.create_future()


async def halt_if_call_is_stopped() -> None:
    """Cancels the call in progress again, since a hook may have swallowed the first cancel."""
    batch = BATCH.get()
    is_stopped = batch and batch.run is CURRENT.get() and batch.cancel_scope.stopped
    if is_stopped and (task := asyncio.current_task()):
        task.cancel()  # a bare CancelledError would pass for the tool's own failure
        await asyncio.sleep(0)


class InFlight(Struct):
    """Surrounds work that a suspend with a grace lets finish."""

    run: RunCore

    def __enter__(self) -> None:
        self.run.shared.busy += 1

    def __exit__(self, *_: object) -> None:
        shared = self.run.shared
        shared.busy -= 1
        if shared.on_idle:
            self.run.loop.call_soon(shared.on_idle)  # once its result has been recorded


class CallBatch:
    """The calls of one round, and the runs and threads that they have started.

    Of the calls that may have effects, `repeatable` has the ids of those that are safe to repeat, and
    `guarded` of the rest. `started` has those of all that were let through.
    """

    def __init__(self, run: RunCore) -> None:
        self.run, self.deadline = run, Countdown(run.loop)
        self.cancel_scope = CancelScope(run.cancel_scope)
        self.guarded: set[str] = set()
        self.repeatable: set[str] = set()
        self.started: set[str] = set()
        self.doubted: dict[str, str] = {}  # why a hook wants a person to approve a call, by its id
        self.prompts: list[str] = []  # the id of the call, for each prompt so far
        # By id, the calls that are to pass the hooks once they are approved, and each call as it is run.
        self.unhooked: dict[str, ToolCall] = {}
        self.as_run: dict[str, ToolCall] = {}
        self.ran: dict[str, tuple[float, float]] = {}  # from when to when, by id
        self.strand: Strand | None = None  # if it goes on beside its run
        self.waiter: asyncio.Future[None] | None = None  # of whoever watches it
        self.order: Order | None = None  # if code has made the call
        self.workflow: Workflow | None = None  # if its tool makes calls of its own
        self._on_thread = False
        self.flights = ExitStack()
        self.open = True
        self.outer = BATCH.get()  # the call that this run is working for, if any
        self._nested: list[RunCore] = []

    def wake(self, *_: object) -> None:
        if self.waiter:
            release(self.waiter)

    def note_thread(self) -> None:
        """Notes a call with effects on a thread. No stop can reach it, so closing waits for its outcome."""
        if self.guarded & self.started and not self._on_thread:
            self._on_thread = True
            self.run.shared.on_threads += 1

    def returned(self) -> None:
        """Notes that nothing of the batch is in flight any more, though it may yet wait for a late result."""
        self.run.shared.on_threads -= self._on_thread
        self._on_thread = False
        self.flights.close()

    async def starting(self, calls: Sequence[ToolCall]) -> None:
        """Stores the start of each call that has effects, as the last step before the calls run."""
        run, history = self.run, self.run.transcript.history
        open_calls = {call.id: known for call in calls if (known := history.open_call(call.id))}
        self.as_run.update((call.id, call) for call in calls)
        await halt_if_winding_down(run)
        fresh = [id for id, known in open_calls.items() if self._note_start(self.as_run[id], known)]
        writer = run.transcript.writer
        if is_guarded := not self.guarded.isdisjoint(open_calls):
            self.flights.enter_context(InFlight(run))
        try:
            if is_guarded or (calls and self.repeatable) or (writer and not writer.holds_claim):
                await run.save()
            await halt_if_call_is_stopped()
        except BaseException:
            for id in fresh:
                if (known := history.open_call(id)) and (known.started or known.tried):
                    # Straight to the transcript, since a suspended run records nothing.
                    run.transcript.record(r.CallWithheld(call_id=id))
            raise
        self.started.update(call.id for call in calls)

    def _note_start(self, call: ToolCall, known: OpenCall) -> bool:
        """Records how the call runs. Gives whether that is the first record of its start."""
        if call.name in DELEGATING and call != (known.cleared or known.call):
            self.run.record(r.CallRewritten(call=call))
        if call.id in self.guarded and not known.started:
            self.run.record(r.CallStarted(call_id=call.id, rewritten=None if call == known.call else call))
        elif call.id in self.repeatable and not known.may_have_started:
            self.run.record(r.CallStarted(call_id=call.id, repeatable=True))
        else:
            return False
        return True

    def nest(self, run: RunCore) -> None:
        """A run that a tool has started is billed to the tool's run, and stopped with the call."""
        self._nested.append(run)
        run.cancel_scope.parent = self.cancel_scope
        if run.shared.deps is None:
            run.shared.deps = self.run.shared.deps
        if run.loop is self.run.loop:
            run.caller, run.ledger.parent = self.run, self.run.ledger
            run.ledger.on_charge = lambda spent: self._record_spend(run, spent)

    def end(self, returned: bool) -> None:
        self.open = False
        self.deadline.cancel()
        if self.workflow:
            self.workflow.close()
        self.returned()
        if self.strand:
            self.strand.end()
        if not returned:
            self.cancel_scope.stop()
        for nested in self._nested:
            if nested.link is None:
                if not nested.caller and (spent := nested.ledger.spent):  # it ran on another loop
                    self.run.charge(spent, record=True)
                if returned:
                    nested.detach()
                else:
                    call_on(nested.loop, nested.stop)
                    self.run.hold_until(nested.drained)

    def _record_spend(self, nested: RunCore, spent: Spent) -> None:
        """Records it as it comes, since a suspend or a crash may keep the call from ending."""
        if nested.caller and nested.link is None:
            self.run.record(r.SpendAdded(spent=spent))


BATCH: ContextVar[CallBatch | None] = ContextVar("retinue_batch", default=None)
CALL_ID: ContextVar[str | None] = ContextVar("retinue_call", default=None)


def current_batch() -> CallBatch | None:
    """Gives the calls in progress. A child inherits its parent's context, but not that batch."""
    batch = BATCH.get()
    return batch if batch and batch.open and batch.run is CURRENT.get() else None


def current_order() -> Order | None:
    """Gives what code said of the call in progress, or None if a model made that call."""
    return batch.order if (batch := current_batch()) else None


def start_run(run: RunCore, body: Body) -> None:
    if run.link is None and (batch := current_batch()):
        batch.nest(run)
    run.start(body)
