"""One child as its worker sees it: built there, under a stand-in for the parent that is far away."""

import asyncio
import inspect
import itertools
import math
import os
import pickle
from collections.abc import Callable
from typing import Any

import msgspec

from retinue.actors.wording import AGENT_ENDED
from retinue.delegation.subagents import Spawn
from retinue.integrations.ray import wire
from retinue.integrations.ray.caps import mirror
from retinue.protocol import AnyEvent, Log, QuestionOutcome, RunEnded, RunResult, RunStarted, Subagent, Token
from retinue.protocol.text import describe
from retinue.runs.context import CURRENT
from retinue.runs.gate import Gate
from retinue.runs.link import Link
from retinue.runs.run import Run
from retinue.runs.subscription import Feed
from retinue.system.future import Future, Promise, call_on, resolved

TOKEN_LINGER = 0.02
_OVER = QuestionOutcome("cancel", reason=AGENT_ENDED)


class Guest(Link):
    """The child's run takes this link, and so reports to the stand-in's stream, ledger and gate."""

    def __init__(self, start: wire.Start, build: Spawn, outbox: wire.Outbox, forget: Callable[[int], object]):
        self.key, self._outbox, self._forget = start.child, outbox, forget
        self._loop = asyncio.get_running_loop()
        self._gate = RemoteGate(self)
        self._stand_in = Run(_until_cancelled, None, None, None, None, self._gate)
        self._stand_in._stream.backlog = None
        self._stand_in._add_feed(Relay(self._relay))
        mirror(start.caps, self._stand_in._ledger)
        super().__init__(self._stand_in, "", None, "")
        self.tickets = itertools.count()
        self.closed = self._stopped = self._built = False
        self._steered = 0
        self._questions: dict[int, Promise[QuestionOutcome]] = {}
        self._building = self._loop.create_task(self._build(build, start.order))
        self._building.add_done_callback(self._build_over)

    # For its run

    @property
    def stopped(self) -> bool:
        return self._stopped

    def ask(self, message: str, schema: dict[str, Any] | None = None) -> Future[QuestionOutcome]:
        try:
            encoded = None if schema is None else msgspec.json.encode(schema)
        except (TypeError, ValueError, RecursionError) as error:
            return resolved(
                QuestionOutcome("cancel", reason=f"the schema is not a valid JSON Schema: {error}")
            )
        promise: Promise[QuestionOutcome] = Promise(self._loop)
        call_on(self._loop, self._post, message if isinstance(message, str) else "", encoded, promise)
        return promise

    def _post(self, message: str, schema: bytes | None, promise: Promise[QuestionOutcome]) -> None:
        if self.closed or (self.run and self.run._over):
            promise.resolve(_OVER)
            return
        ticket = next(self.tickets)
        self._questions[ticket] = promise
        self.send(wire.Ask(self.key, ticket, message, schema))

    # From the parent

    def receive(self, note: wire.Note) -> None:
        match note:
            case wire.Entered():
                self._stopped |= note.stopped
                mirror(note.caps, self._stand_in._ledger)
                self._gate.admit(note.ticket)
            case wire.CapReached():
                mirror(note.caps, self._stand_in._ledger)
            case wire.Answer():
                self._questions.pop(note.ticket).resolve(note.outcome)
            case wire.Steer():
                self._steered += bool(self.run and self.run.steer(note.message))
            case wire.Stop():
                self._stopped = True
                self._building.cancel()
                if self.run:
                    self.run._stop(note.again)

    # To the parent

    def send(self, note: wire.Note, linger: float = 0) -> None:
        if self.closed:
            return
        ledger = self._stand_in._ledger  # it holds what has been charged and not yet reported
        if ledger.spent is not None:
            self._outbox.put(pickle.dumps(wire.Charged(self.key, ledger.spent)))
            ledger.spent = None
        self._outbox.put(pickle.dumps(note), linger=linger)

    def _relay(self, event: AnyEvent) -> None:
        innermost = event = event.inner if isinstance(event, Subagent) else event
        if isinstance(event, RunStarted | RunEnded):  # the proxy has its own
            return
        while isinstance(innermost, Subagent):
            innermost = innermost.inner
        try:
            self.send(wire.Emitted(self.key, event), TOKEN_LINGER if isinstance(innermost, Token) else 0)
        except Exception as error:
            dropped = Log("error", f"A {innermost.type} event could not be sent: {describe(error)}")
            self.send(wire.Emitted(self.key, dropped))

    # Life

    async def _build(self, build: Spawn, order: bytes) -> None:
        try:
            spec, self.answer_format = pickle.loads(order)
            self.agent_id, self.agent_type, self.label = spec.agent_id, spec.type.name, spec.label
            CURRENT.set(self)
            made = build(spec)
            self._adopt(await made if inspect.isawaitable(made) else made)
        except SystemExit as error:  # it would end the loop that the other children run on
            raise RuntimeError(describe(error)) from None

    def _adopt(self, made: Any) -> None:
        run = getattr(made, "run", None)
        if not isinstance(run, Run) or not hasattr(made, "session_path"):
            raise TypeError(
                f"build returned {type(made).__name__}, not a Child with a `run` and a `session_path`"
            )
        path = os.fspath(made.session_path or "")
        if run is not self.run:
            if run._link or run._loop is not self._loop or run is self.parent:
                raise ValueError("build returned a run that belongs to another agent or another event loop")
            if self.run:
                self.run._detach()
            run._attach(self)
        self._built = True
        self.send(wire.Built(self.key, path, run._steerable))
        if self._stopped:
            run.cancel()
        run.result.add_done_callback(self._ended)

    def _build_over(self, task: "asyncio.Task[None]") -> None:
        self.used = True
        if not self._built:
            error = None if task.cancelled() else task.exception()
            self.send(wire.NotBuilt(self.key, describe(error) if error else None))
            if self.run:  # it was started before the build failed
                self.run.cancel()
        if self.run:
            self.run.drained.add_done_callback(self._close)
        else:
            self._close()

    def _ended(self, result: Future[RunResult]) -> None:
        # Its spend has been reported charge by charge.
        self.send(wire.Ended(self.key, msgspec.structs.replace(result.get(), spent=None), self._steered))

    def _close(self, _: object = None) -> None:
        self.send(wire.Drained(self.key))
        self.closed = self._stopped = True
        self._forget(self.key)
        self._stand_in.cancel()
        self._gate.admit_all()
        for promise in self._questions.values():
            promise.resolve(_OVER)


class RemoteGate(Gate):
    """Each model request waits here for the parent, which alone knows the tree's spend, stops and limit."""

    def __init__(self, guest: Guest) -> None:
        super().__init__(math.inf)
        self._guest = guest
        self._waiting: dict[int, Promise[None]] = {}
        self._held: list[int] = []

    async def enter(self) -> None:
        guest = self._guest
        ticket = next(guest.tickets)
        if not guest.closed:
            turn = self._waiting[ticket] = Promise[None](None)
            guest.send(wire.Enter(guest.key, ticket))
            try:
                await turn
            except asyncio.CancelledError:
                guest.send(wire.Leave(guest.key, ticket))
                raise
            finally:
                del self._waiting[ticket]
        self._held.append(ticket)

    def leave(self) -> None:
        self._guest.send(wire.Leave(self._guest.key, self._held.pop()))

    def admit(self, ticket: int) -> None:
        if turn := self._waiting.get(ticket):
            turn.resolve(None)

    def admit_all(self) -> None:
        """Whoever is still waiting goes on to find that it has been stopped."""
        for ticket in list(self._waiting):
            self.admit(ticket)


class Relay(Feed):
    """Passes each event on at once, so that events keep their place among the other notes."""

    def __init__(self, relay: Callable[[AnyEvent], None]) -> None:
        super().__init__(1)
        self._relay = relay

    def offer(self, event: AnyEvent) -> None:
        self._relay(event)


async def _until_cancelled(run: Run) -> RunResult:
    return await asyncio.Future[RunResult]()
