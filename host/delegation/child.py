"""The host side of one child's life: calling `spawn`, stopping the run, and reporting its end."""

import asyncio
import contextvars
import inspect
import os
from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from loguru import logger

from retinue.delegation import wording
from retinue.protocol import AgentChanged, Deliverable, Origin, QuestionOutcome, RunResult
from retinue.protocol import messages as m
from retinue.protocol import records as r
from retinue.protocol.text import describe, excerpt
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.context import CURRENT
from retinue.runs.link import Link
from retinue.runs.run import Run
from retinue.system.future import Future

if TYPE_CHECKING:
    from retinue.delegation.scope import Scope

_NEVER_STARTED = RunResult("cancelled", reason="never-started")


class Delegation(Link):
    """One generation of one child. A dialect says how to `spawn` it, and may word its end differently.

    With `agent_id`, it is a new generation of an agent that has ended.
    """

    __slots__ = (
        "_stopped", "_task", "_timer", "background", "call_is_open", "context", "ending", "generation", "key",
        "operation", "prompt", "scope", "tool", "verdict", "wedged",
    )  # fmt: skip

    scope: "Scope"
    context: contextvars.Context

    def __init__(
        self,
        call_id: str,
        tool: str,
        agent_type: str,
        prompt: str,
        label: str | None,
        background: bool,
        answer_format: AnswerFormat | None = None,
        agent_id: str = "",
        generation: int = 1,
    ) -> None:
        super().__init__(None, agent_type, label, call_id, answer_format)
        self.tool, self.prompt, self.background = tool, prompt, background
        self.agent_id, self.generation = agent_id, generation
        self.key = 0  # until it is submitted
        self.operation: str | None = None
        self.verdict: m.Verdict | None = None
        self.ending: m.Ending | None = None
        self.call_is_open = True
        self.wedged = self._stopped = False
        self._task: asyncio.Future[Any] | None = None  # an async spawn, or the wrap-up
        self._timer: asyncio.TimerHandle | None = None

    # For dialects

    def spawn(self) -> Any:
        """Something with `run` and `session_path`, or an awaitable of it."""
        raise NotImplementedError

    def wrap_up(self, result: RunResult) -> Awaitable[None] | None:
        """Work to do between the result and its report, on every way out. No stop interrupts it."""
        return None

    def word_result(self, result: RunResult) -> str:
        return wording.result_text(self.agent_id, result)

    def word_turn(self, result: RunResult, text: str) -> tuple[str, str, str]:
        """Head, body and tail."""
        return (
            wording.turn_head(self.agent_id, self.label or self.prompt, result.outcome == "completed"),
            text,
            "",
        )

    def forgotten(self) -> None:
        """It was refused, or has drained."""

    # For its run

    @property
    def stopped(self) -> bool:
        return self._stopped or self.key < self.scope.pool.stopped_below

    def ask(self, message: str, schema: dict[str, Any] | None = None) -> Future[QuestionOutcome]:
        return self.scope.pool.post_question(self, message, schema)

    # Starting

    def start(self, admitted: m.Admitted) -> None:
        self.agent_id, self.operation = admitted.agent_id, admitted.operation
        self.scope.pool.by_id[self.agent_id] = self
        if admitted.stopped or self.stopped or (self.parent and self.parent._is_stopped()):
            self._conclude(_NEVER_STARTED, "error")
            return
        context = self.context.copy()
        try:
            made = context.run(self._call_spawn)
        except (Exception, asyncio.CancelledError) as error:
            self._spawn_failed(describe(error))
            return
        if not isinstance(made, asyncio.Future):
            self._adopt(made)
            return
        self._task = made
        made.add_done_callback(self._spawn_returned)
        self.show("starting")
        self._record(r.SubagentAdmitted)
        if self.background:
            self.scope.send(m.Queued(self.scope.id, self.key))

    def _call_spawn(self) -> Any:
        CURRENT.set(self)
        made = self.spawn()
        return (
            asyncio.ensure_future(made) if hasattr(made, "__await__") and inspect.isawaitable(made) else made
        )

    def _spawn_returned(self, task: "asyncio.Future[Any]") -> None:
        self._task = None
        if task.cancelled():
            self._stop_run()
            self._conclude(_NEVER_STARTED, "error")
        elif error := task.exception():
            self._spawn_failed(describe(error))
        else:
            self._adopt(task.result())
        self._check_drained()

    def _spawn_failed(self, fault: str) -> None:
        self._stop_run()  # it may have started one before it failed
        self._conclude(RunResult("failed", reason="spawn-failed", detail=fault), "error")

    def _adopt(self, made: Any) -> None:
        run, path = getattr(made, "run", None), getattr(made, "session_path", None)
        if (
            not isinstance(run, Run)
            or not hasattr(made, "session_path")
            or not isinstance(path or "", (str, os.PathLike))
        ):
            self._spawn_failed(
                f"spawn returned {type(made).__name__}, not a Child with a `run` and a `session_path`"
            )
            return
        if run is not self.run:
            if run._link or run._loop is not self.scope.pool.port.loop or run is self.parent:
                self._spawn_failed("spawn returned a run that belongs to another agent or another event loop")
                return
            if self.run:
                self.run._detach()
            run._attach(self)
        path = os.fspath(path or "")
        if self.parent and self.parent._session:
            self._record(
                r.SubagentSpawned, prompt=self.prompt, child_path=_as_stored(path, self.parent._session.path)
            )
        if self.ending is None:
            self.show("working")
            self.scope.send(m.Started(self.scope.id, self.key, path))
        if self.stopped:
            run.cancel()
        run._result.add_done_callback(self._run_ended)

    # Stopping

    def mark_stopped(self) -> None:
        """The supervisor's signal is on its way. Meanwhile nothing new may start."""
        self._stopped = True

    def stop(self) -> None:
        self._stopped = True
        if (
            self._task
            and self.ending is None
            and (self.wedged or not getattr(self._task, "cancelling", int)())
        ):
            self._task.cancel()
        self._stop_run()

    def _stop_run(self) -> None:
        if self.run:
            self.run._stop(again=self.wedged)

    def start_grace(self, grace: m.StartGrace) -> None:
        if self._timer:
            self._timer.cancel()
        over = m.GraceOver(grace.scope, grace.child, grace.grace)
        self._timer = self.scope.pool.port.loop.call_later(grace.seconds, self.scope.send, over)

    def give_up(self, result: RunResult, ending: m.Ending) -> None:
        """Report now, whatever is still going on."""
        if self.verdict is None:
            self.ending = ending
            self._report(result)

    def abort(self) -> list[str]:
        """The system is gone, and the event loop may be too."""
        self._stopped = True
        if self._timer:
            self._timer.cancel()
        if not self.agent_id:
            return []
        self.give_up(RunResult("failed", reason="unstoppable"), "unstoppable")
        return [self.agent_id, *(self.run._abort() if self.run else ())]

    # Ending

    def _run_ended(self, future: Future[RunResult]) -> None:
        result = future.get()
        if self.answer_format and result.outcome == "completed":
            problem = self.answer_format.problem(result.text)
            result = msgspec.structs.replace(result, text=self.answer_format.unwrap(result.text))
            if problem:
                result = msgspec.structs.replace(
                    result, outcome="failed", reason="invalid-answer", detail=problem
                )
        self._conclude(result, "final")

    def _conclude(self, result: RunResult, ending: m.Ending) -> None:
        self.used = True
        self.ending = self.ending or ending
        try:
            work = None if self.scope.pool.port.closed else self.wrap_up(result)
        except Exception:
            logger.exception("Wrapping up {} failed", self.agent_id)
            work = None
        if work is None:
            self._report(result)
            return

        def wrapped_up(task: "asyncio.Future[None]") -> None:
            if not task.cancelled() and task.exception():
                logger.opt(exception=task.exception()).error("Wrapping up {} failed", self.agent_id)
            self._task = None
            self._report(result)

        self._task = asyncio.ensure_future(work)
        self._task.add_done_callback(wrapped_up)

    def _report(self, result: RunResult) -> None:
        """Record and bill come first, so that whoever hears of the end finds both done."""
        if self.verdict is not None:
            self._report_late(result)
            return
        assert self.ending is not None
        text = self.word_result(result)
        outcome = "unknown" if result.reason in ("unstoppable", "worker-lost") else result.outcome
        turn = self._turn(result, text) if self.operation else None
        origin = Origin(
            kind="subagent",
            operation=self.operation,
            call_id=self.call_id,
            agent_id=self.agent_id,
            generation=self.generation,
        )
        self.verdict = m.Verdict(text, outcome != "completed", origin)
        if self.parent and self.parent._session:
            self._record_end(outcome, text, turn)
        drained = not self._is_busy()
        self.show("done" if drained else "draining", outcome)
        self.scope.child_ended(self, turn, drained)
        if drained:
            self._forget()
        elif self.run:
            self.run._drained.add_done_callback(self._check_drained)

    def _report_late(self, result: RunResult) -> None:
        """It was given up on. A real answer is still worth a turn."""
        if result.outcome == "completed" and self.operation:
            self.scope.push_late(self._turn(result, self.word_result(result)))
        if self.run:
            self.run._drained.add_done_callback(self._check_drained)
        self._check_drained()

    def _is_busy(self) -> bool:
        run = self.run
        return self._task is not None or bool(run and not (run._over and run._holds <= 0))

    def _check_drained(self, _: object = None) -> None:
        if self.verdict and self.key in self.scope.children and not self._is_busy():
            self.show("done")
            for road in ("supervisor", "composer"):
                self.scope.pool.port.send(road, m.Drained(self.scope.id, self.key))
            self._forget()

    def _forget(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.run, self.used = None, True
        self.scope.forget(self)

    def _turn(self, result: RunResult, text: str) -> Deliverable:
        extras = (
            ("operation", self.operation or ""),
            ("call-id", self.call_id),
            ("agent-id", self.agent_id),
            ("generation", str(self.generation)),
        )
        return Deliverable("subagent", *self.word_turn(result, text), extras)

    # Telling the parent's stream and transcript

    def show(
        self,
        state: Literal["starting", "working", "asking", "draining", "wedged", "done"],
        outcome: str | None = None,
        text: str | None = None,
    ) -> None:
        if self.parent:
            event = AgentChanged(
                self.agent_id, self.agent_type, self.label, self.call_id, state, outcome, text
            )
            self.parent._publish(event)

    def _record(self, kind: type[r.SubagentAdmitted | r.SubagentSpawned], **more: Any) -> None:
        if self.parent and self.parent._session:
            self.parent._record(
                kind(**self._identity(), agent_type=self.agent_type, label=self.label, **more)
            )

    def _record_end(self, outcome: str, text: str, turn: Deliverable | None) -> None:
        assert self.parent is not None
        end = {**self._identity(), "outcome": outcome, "spent": self.run.spent if self.run else None}
        self.parent._record(r.SubagentReport(**end, text=text, turn=turn))
        self.parent._record(r.SubagentSettled(**end, result=excerpt(text, r.EXCERPT_LIMIT)))

    def _identity(self) -> dict[str, Any]:
        return {"agent_id": self.agent_id, "generation": self.generation, "call_id": self.call_id}


def _as_stored(child_path: str, transcript: Path | None) -> str:
    """Relative where it can be, so that a transcript can be moved together with its children's."""
    if not child_path or transcript is None:
        return child_path
    folder = f"{transcript.parent}{os.sep}"
    return child_path.removeprefix(folder) if child_path.startswith(f"{transcript}.d{os.sep}") else child_path
