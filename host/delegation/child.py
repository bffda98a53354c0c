"""The host side of one child's life: calling `spawn`, stopping the run, and reporting its end.

A child that has no result `cancel_grace` after a stop is given up on. That, or being busy `drain_grace` after
its result, makes it *wedged*: it can still be listed and stopped, but holds no slot.
"""

import asyncio
import contextvars
import inspect
import os
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import msgspec
from loguru import logger

from retinue.delegation.report import Reported
from retinue.protocol import Attachment, Deliverable, LiveAgent, QuestionOutcome, RunResult
from retinue.protocol import messages as m
from retinue.protocol import records as r
from retinue.protocol.chat import named_in
from retinue.protocol.text import describe
from retinue.runs import hooks
from retinue.runs.core import CURRENT, RunCore
from retinue.runs.countdown import Countdown
from retinue.runs.ending import review
from retinue.runs.link import Link
from retinue.runs.run import Run
from retinue.system.future import Future, Promise, as_future, start_task
from retinue.system.handle import core_of
from retinue.system.port import Port

_NEVER_STARTED = RunResult("cancelled", reason="never-started")
_INTERRUPTED = RunResult("cancelled", reason="interrupted")
_UNSTOPPABLE = RunResult("failed", reason="unstoppable")


class Home(Protocol):
    """This is what a child needs of the run scope that it belongs to."""

    id: int
    port: Port
    rules: m.PoolRules

    def ask(self, child: "Delegation", message: str, schema: Any) -> Future[QuestionOutcome]: ...
    def push(self, turn: Deliverable, answers: str | None = None) -> None: ...
    def forget(self, child: "Delegation") -> None: ...


class Asked(msgspec.Struct):
    """This is a child's open question. `asked_in` is the key of the call or function that asks.

    The child's next question is refused, unless this one is from before a restart or is being withdrawn.
    """

    question: m.Question
    child: "Delegation"
    promise: Promise[QuestionOutcome]
    asked_in: str | None
    recorded: bool
    in_view: bool  # shown to the model since it last ended its turn
    lets_next_wait: bool = False


class KeptQuestion(NamedTuple):
    """This is a question from before a restart, with the outcome that it has had or will have."""

    asked_in: str | None
    message: str
    schema: Any
    outcome: Future[QuestionOutcome]


class Delegation(Reported):
    """This is one generation of one child. A dialect's subclass says how to `spawn` it."""

    home: Home
    context: contextvars.Context
    key = 0  # while it is not its scope's
    admitted = False
    slot: Promise[None] | None = None  # only one that was queued has to wait for it
    asked: Asked | None = None
    kept_questions: list[KeptQuestion] | None = None  # until it asks them again
    question_seen = 0  # the token of the last that its parent's model was shown
    ending: m.Ending | None = None
    verdict: m.Verdict | None = None
    wedged = False
    _spawning: asyncio.Future[Any] | None = None
    _concluding: asyncio.Future[None] | None = None
    _grace: Countdown | None = None

    # For dialects

    def spawn(self) -> Any:
        """Builds the child: something with `run` and `session_path`, or an awaitable of that."""
        raise NotImplementedError

    @property
    def attachments(self) -> tuple[Attachment, ...]:
        """Gives the attachments in the parent's conversation that the brief names."""
        return named_in(self.prompt, self.parent.transcript.history.window.messages) if self.parent else ()

    @property
    def has_wrap_up(self) -> bool:
        return False

    async def wrap_up(self) -> None:
        """Does any work between the result and its report, on every way out but a suspend."""

    def forgotten(self) -> None:
        """This is called once the child has been refused, or has drained."""

    async def wait_for_slot(self) -> None:
        """In a pool that queues, `spawn` must await this before it starts any work."""
        if self.slot:
            await self.slot
            if self.cancel_scope.stopped:
                raise asyncio.CancelledError
            self.show("starting")

    def ask(self, message: str, schema: dict[str, Any] | None = None) -> Future[QuestionOutcome]:
        return self.home.ask(self, message, schema)

    # Starting

    @property
    def is_new_agent(self) -> bool:
        return self.generation == 1 and self.earlier is None

    def start(self) -> None:
        if self.earlier and self.background:  # no call is left to carry its end, so that must come as a turn
            self._send(m.Started)
        if self.cancel_scope.stopped or (self.earlier and self.earlier.halted):
            self._conclude_unstarted()
            return
        try:
            made = self.context.copy().run(self._call_spawn)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self._spawn_failed(describe(error))
            return
        if not isinstance(made, asyncio.Future):
            self._adopt(made)
            return
        self._spawning = made
        made.add_done_callback(self._spawn_returned)
        self.show("queued" if self.slot else "starting")
        if self.earlier is None:
            self._record_start(r.SubagentAdmitted, queued=self.slot is not None)
        if self.background:
            self._send(m.Started)

    def _call_spawn(self) -> Any:
        CURRENT.set(self)
        made = self.spawn()
        return as_future(made) if hasattr(made, "__await__") and inspect.isawaitable(made) else made

    def _spawn_returned(self, task: "asyncio.Future[Any]") -> None:
        self._spawning = None
        if task.cancelled():
            self._stop_run()
            self._conclude_unstarted()
        elif error := task.exception():
            self._spawn_failed(describe(error))
        else:
            self._adopt(task.result())
        self._check_drained()

    def _conclude_unstarted(self) -> None:
        """Ends a child that never ran here. One that was to be resumed may have worked earlier."""
        self._conclude(_INTERRUPTED if self.earlier and self.earlier.spawn else _NEVER_STARTED, "error")

    def _spawn_failed(self, fault: str) -> None:
        self._stop_run()  # it may have started one before it failed
        self._conclude(RunResult("failed", reason="spawn-failed", detail=fault), "error")

    def _adopt(self, made: Any) -> None:
        try:
            run, path = adopt(self, made, self.home.port.loop)
        except TypeError as error:
            self._spawn_failed(f"spawn returned {error}")
            return
        if is_first_spawn := not (self.earlier and self.earlier.spawn):
            self._record_spawn(path)
        if self.ending is None:
            self.show("working", again=not is_first_spawn)
            if self.background:
                self._send(m.Started)
        self.session_path = path
        if self.cancel_scope.stopped:
            run.stop()
        if self.hooks and is_first_spawn:
            self.greeting = self.context.run(start_task, hooks.child_started(self.hooks, run))
        run.result.add_done_callback(self._run_ended)

    def _send(self, news: type[m.ChildMessage]) -> None:
        self.home.port.send("composer", news(self.home.id, self.key))

    def listing(self) -> LiveAgent:
        has_ended = self.verdict is not None
        queued = bool(self.slot and not (self.slot.done() or has_ended))
        starting = self.session_path is None and not (queued or has_ended)
        path = self.session_path or ""
        return LiveAgent(
            self.agent_id, self.agent_type, self.label, path, starting, has_ended, self.wedged, queued=queued
        )

    # Stopping

    def halt(self) -> None:
        """Asks the supervisor to stop it, for good: it is not resumed after a restart."""
        self.note_halt()
        self._send(m.StopChild)

    def note_halt(self) -> None:
        if self.parent and not (self.ending or self.cancel_scope.stopped):
            self.parent.record(r.SubagentHalted(agent_id=self.agent_id, generation=self.generation))
        self.cancel_scope.stop()

    def stop(self) -> None:
        """Stops the child's `spawn` and its run, on the supervisor's word."""
        self.cancel_scope.stop()
        if self.admitted and not (self.verdict or self._grace):
            self._start_grace(self.home.rules.cancel_grace, self.give_up)
        if self._spawning and (self.wedged or not getattr(self._spawning, "cancelling", int)()):
            self._spawning.cancel()
        self._stop_run()

    def _stop_run(self) -> None:
        if self.run:
            self.run.stop(again=self.wedged)

    def _start_grace(self, seconds: float, then: Callable[[], None]) -> None:
        if not self.home.port.closed:
            self._grace = (self._grace or Countdown(self.home.port.loop)).start(seconds, then)

    def _wedge(self) -> None:
        self.wedged = True
        self.show("wedged")
        self._send(m.Wedged)

    def give_up(self, fault: str | None = None) -> None:
        """Reports the child's end now, whatever is still going on. There is no text for a hook to remove."""
        if self.verdict is None:
            result = RunResult("failed", reason="internal-error", detail=fault) if fault else _UNSTOPPABLE
            if self.hooks and self.ending is None and not self.home.port.closed:
                self.greeting = self.context.run(start_task, review(self, result, after=self.greeting))
            self.ending = "error" if fault else "unstoppable"
            self._report(result)

    def abort(self) -> list[str]:
        """Gives up on the child because the system is gone. The event loop may be gone too."""
        self.cancel_scope.stop()
        if self._grace:
            self._grace.cancel()
        if not self.admitted:
            return []
        self.give_up()
        return [self.agent_id, *(self.run.abort() if self.run else ())]

    # Ending: check the answer's type, hooks, record, tell the composer. Spend was billed as it came.

    def _run_ended(self, future: Future[RunResult]) -> None:
        result = future.get()
        self._conclude(self.answer_format.check(result) if self.answer_format else result, "final")

    def _conclude(self, result: RunResult, ending: m.Ending) -> None:
        self.used = True
        self.ending = self.ending or ending
        if self.home.port.closed or self.cancel_scope.suspension or not (self.hooks or self.has_wrap_up):
            self._report(result)
        else:
            self._concluding = self.context.run(start_task, self._review_and_report(result))

    async def _review_and_report(self, result: RunResult) -> None:
        """Runs the hooks and the wrap-up, and then reports. No stop interrupts it."""
        if not self.reviewed:
            result = await review(self, result, after=self.greeting)
        try:
            await self.wrap_up()
        except Exception:
            logger.exception("Wrapping up {} failed", self.agent_id)
        self._concluding = None
        self._report(result)

    def _report(self, result: RunResult) -> None:
        """Reports the end, once. A real answer that comes after a giving up is still sent as a turn."""
        if self.verdict is None:
            self._settle(result)
        elif result.outcome == "completed" and self.operation and not self.order and self._is_awaited:
            self.home.push(self._turn(result, self.word_result(result)))
        if self.run and self.run.is_working:
            self.run.drained.add_done_callback(self._check_drained)
        elif self.key:
            self._check_drained()

    def _settle(self, result: RunResult) -> None:
        assert self.ending is not None
        self.verdict, turn = self._record_end(result)
        self.withdraw_questions()
        if turn and not self._is_awaited:  # a run that is ending closes what is open
            if result.outcome == "completed" and not self.cancel_scope.suspension:
                self.home.push(turn, self.operation)  # for the next run
            turn = None
        drained = not self.is_busy
        self.show("done" if drained else "draining")
        self.home.port.send(
            "composer", m.Ended(self.home.id, self.key, self.verdict, turn, self.ending, drained)
        )
        if drained:
            self._forget()
        elif self.ending == "unstoppable":
            self._wedge()
        else:
            self._start_grace(self.home.rules.drain_grace, self._wedge)

    @property
    def _is_awaited(self) -> bool:
        return self.parent is not None and not self.parent.cancel_scope.stopped

    @property
    def is_busy(self) -> bool:
        return bool(self._spawning or self._concluding or (self.run and self.run.is_working))

    def _check_drained(self, _: object = None) -> None:
        if self.verdict and self.key and not self.is_busy:
            self.show("done")
            self._send(m.Drained)
            self._forget()

    def _forget(self) -> None:
        if self._grace:
            self._grace.cancel()
        self.home.forget(self)
        self.run, self.used, self.key = None, True, 0


def adopt(link: Link[RunCore], made: Any, loop: asyncio.AbstractEventLoop) -> tuple[RunCore, str]:
    """Ties what a `spawn` returned to its link, and gives its run and path. A `TypeError` names a misfit."""
    handle, path = getattr(made, "run", None), getattr(made, "session_path", 0)
    if not isinstance(handle, Run) or not (path is None or isinstance(path, (str, os.PathLike))):
        raise TypeError(f"{type(made).__name__}, not a Child with a `run` and a `session_path`")
    run = core_of(handle)
    if run is not link.run:
        if run.link or run.loop is not loop or run is link.parent:
            raise TypeError("a run that belongs to another agent or another event loop")
        if link.run:
            link.run.detach()
        run.attach(link)
    return run, os.fspath(path or "")
