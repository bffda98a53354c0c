"""One child's life on its worker: built there, and linked to the parent that is far away."""

import asyncio
import inspect
import pickle
from collections.abc import Callable
from typing import Any

import msgspec

from retinue.actors.wording import AGENT_ENDED
from retinue.delegation.child import adopt
from retinue.delegation.questions import cancelled
from retinue.delegation.subagents import Spawn, SpawnSpec
from retinue.integrations.ray import wire
from retinue.integrations.ray.far_parent import FarParent
from retinue.integrations.ray.line import Line, LineClosed
from retinue.protocol import QuestionOutcome, RunResult
from retinue.protocol.text import describe
from retinue.runs.core import CURRENT, RunCore
from retinue.runs.hooks import watching_children
from retinue.runs.link import Link
from retinue.stores.base import InUse
from retinue.system.future import Future, Promise, call_on, resolved
from retinue.tools.rules import IN_FORCE

_CLAIM_RETRY = 0.5


class Guest(Link[RunCore]):
    def __init__(
        self, start: wire.Start, charter: wire.Charter, outbox: wire.Outbox, forget: Callable[[int], object]
    ):
        self._key, self._forget = start.child, forget
        self._line = Line(start.child, outbox)
        self._far = FarParent(self._line, start)
        super().__init__(self._far, "", None, "")
        self._loop, self.hooks = self._far.loop, watching_children(self._far.hooks)
        self._built = False
        self._steered = 0
        self._building = self._loop.create_task(self._build(charter, start))
        self._building.add_done_callback(self._build_over)

    def ask(self, message: str, schema: dict[str, Any] | None = None) -> Future[QuestionOutcome]:
        try:
            encoded = None if schema is None else msgspec.json.encode(schema)
        except (TypeError, ValueError, RecursionError) as error:
            return resolved(cancelled(f"the schema is not a valid JSON Schema: {error}"))
        promise: Promise[QuestionOutcome] = Promise(self._loop)
        question = wire.Question(message if isinstance(message, str) else "", encoded)
        call_on(self._loop, self._loop.create_task, self._put(question, promise))
        return promise

    async def _put(self, question: wire.Question, promise: Promise[QuestionOutcome]) -> None:
        try:
            promise.resolve(await self._line.call(question))
        except LineClosed:
            promise.resolve(cancelled(AGENT_ENDED))
        except RuntimeError as error:
            promise.resolve(cancelled(str(error)))

    def receive(self, note: wire.Note) -> None:
        match note:
            case wire.Return():
                self._line.answer(note)
            case wire.Standing():
                self._far.catch_up(note.counted)
            case wire.AgentsLeft():
                self._far.limit_agents(note)
            case wire.Steer():
                self._steered += bool(self.run and self.run.post(note.message))
            case wire.Stop():
                self.cancel_scope.stop(note.cause)
                self._building.cancel()
                if self.run:
                    self.run.stop(again=note.again)

    async def _build(self, charter: wire.Charter, start: wire.Start) -> None:
        try:
            spec, self.answer_format = pickle.loads(start.order)
            self.agent_id, self.agent_type, self.label = spec.agent_id, spec.type.name, spec.label
            CURRENT.set(self)
            IN_FORCE.set(start.in_force)
            if start.resumed and charter.resume:
                self._adopt(await self._once_free(charter.resume, spec, charter.patience))
            else:
                self._adopt(await _call(charter.build, spec))
        except SystemExit as error:  # it would end the loop that the other children run on
            raise RuntimeError(describe(error)) from None

    async def _once_free(self, resume: Spawn, spec: SpawnSpec, patience: float) -> Any:
        """A lost worker's claim on the transcript may last until its lease runs out."""
        deadline = self._loop.time() + patience
        while True:
            try:
                return await _call(resume, spec)
            except InUse:
                if self.used or self._loop.time() >= deadline:
                    raise
            await asyncio.sleep(_CLAIM_RETRY)

    def _adopt(self, made: Any) -> None:
        try:
            run, path = adopt(self, made, self._loop)
        except TypeError as error:
            raise TypeError(f"build returned {error}") from None
        self._built = True
        self._line.send(wire.Built(self._key, path, steerable=run.rounds is not None))
        if self.cancel_scope.stopped:
            run.stop()
        run.result.add_done_callback(self._ended)

    def _build_over(self, task: "asyncio.Task[None]") -> None:
        self.used = True
        if not self._built:
            error = None if task.cancelled() else task.exception()
            self._line.send(wire.NotBuilt(self._key, describe(error) if error else None))
            if self.run:  # it was started before the build failed
                self.run.stop()
        if self.run:
            self.run.drained.add_done_callback(self._close)
        else:
            self._close()

    def _ended(self, future: Future[RunResult]) -> None:
        result = msgspec.structs.replace(future.get(), output=None)  # the parent decodes a typed answer
        self._line.send(wire.Ended(self._key, result, self._steered, self.reviewed))

    def _close(self, _: object = None) -> None:
        self._line.send(wire.Drained(self._key))
        self.cancel_scope.stop()
        self._line.close()
        self._forget(self._key)
        self._far.abort()


async def _call(build: Spawn, spec: SpawnSpec) -> Any:
    made = build(spec)
    return await made if inspect.isawaitable(made) else made
