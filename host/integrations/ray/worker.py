"""The Ray actor: one process that builds many children, and runs them on its event loop."""

import asyncio
import contextlib
import inspect
import os
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from retinue.actors.wording import AGENT_ENDED
from retinue.delegation.child import adopt
from retinue.delegation.questions import CALL_ENDED, cancelled
from retinue.delegation.subagents import SpawnSpec
from retinue.integrations.ray import wire
from retinue.integrations.ray.remote_parent import Closed, Connection, RemoteParent
from retinue.processes.ties import ends_with_us
from retinue.protocol import QuestionOutcome, RunResult
from retinue.protocol.text import describe
from retinue.runs.calls import CALL_ID
from retinue.runs.cancel_scope import Stop
from retinue.runs.core import CURRENT, RunCore
from retinue.runs.hooks import watching_children
from retinue.runs.link import Link
from retinue.stores.base import InUse
from retinue.system.faults import ordinary_faults
from retinue.system.future import Future, resolved, spawn, start_task
from retinue.system.system import System
from retinue.tools.rules import IN_FORCE

_CLAIM_RETRY = 0.5
_system: System | None = None


def worker_system() -> System:
    """Give the `System` of the worker that `build` runs on, for a child that delegates or has a bus."""
    if _system is None:
        raise RuntimeError("worker_system() is for a RayPool's build function, and this is not a worker")
    return _system


class Worker:
    async def open(self, builders: bytes) -> None:
        global _system
        self._builders = pickle.loads(builders)
        self._outbox = wire.Outbox()
        self._children: dict[int, _Child] = {}
        self._for_life = contextlib.AsyncExitStack()
        # Ray kills a worker with no warning, and spares whatever a shell command has started.
        os.environ.update(self._for_life.enter_context(ends_with_us()).environment)
        _system = await self._for_life.enter_async_context(System())

    async def deliver(self, batch: list[bytes]) -> None:
        for key, method, arguments in map(pickle.loads, batch):
            if method == "start":
                connection, forget = Connection(key, self._outbox), partial(self._children.pop, key)
                self._children[key] = _Child(connection, self._builders, forget, *arguments)
            elif child := self._children.get(key):
                getattr(child, method)(*arguments)

    async def collect(self) -> list[bytes]:
        """Waits until there is something to say."""
        return await self._outbox.take()


class _Child(Link[RunCore]):
    """One child's life on its worker, from its building until it has drained."""

    def __init__(
        self, connection: Connection, builders: wire.Builders, forget: Callable[[], object], start: wire.Start
    ) -> None:
        self._connection, self._builders, self._forget = connection, builders, forget
        self._parent = RemoteParent(connection, start)
        super().__init__(self._parent, "", None, "")
        self.hooks = watching_children(self._parent.hooks)
        self.answer, self.catch_up = connection.answer, self._parent.catch_up
        self._steered = 0
        self._building = start_task(self._build(start))
        self._building.add_done_callback(self._build_over)

    def steer(self, message: str) -> None:
        self._steered += bool(self.run and self.run.post(message))

    def stop(self, cause: Stop, again: bool) -> None:
        self.cancel_scope.stop(cause)
        self._building.cancel()
        if self.run:
            self.run.stop(again=again)

    def ask(self, message: str, schema: dict[str, Any] | None = None) -> Future[QuestionOutcome]:
        try:
            encoded = None if schema is None else msgspec.json.encode(schema)
        except (TypeError, ValueError, RecursionError) as error:
            return resolved(cancelled(f"the schema is not a valid JSON Schema: {error}"))

        async def put() -> QuestionOutcome:
            if self.run and (task := asyncio.current_task()):
                self.note_question(task, self.run.transcript.history.call_key(CALL_ID.get()), task.cancel)
            try:
                return await self._connection.request.ask_parent(text, encoded)
            except asyncio.CancelledError:
                return cancelled(CALL_ENDED)
            except Closed:
                return cancelled(AGENT_ENDED)
            except RuntimeError as error:
                return cancelled(str(error))

        text = message if isinstance(message, str) else ""
        return spawn(self._parent.loop, put)

    async def _build(self, start: wire.Start) -> None:
        with ordinary_faults():
            spec, self.answer_format = pickle.loads(start.order)
            self.agent_id, self.agent_type, self.label = spec.agent_id, spec.type.name, spec.label
            CURRENT.set(self)
            IN_FORCE.set(start.in_force)
            made = await self._make(spec, start.resumed)
        try:
            run, path = adopt(self, made, self._parent.loop)
        except TypeError as error:
            raise TypeError(f"build returned {error}") from None
        self._connection.tell.on_built(path, run.rounds is not None)
        if self.cancel_scope.stopped:
            run.stop()
        run.result.add_done_callback(self._ended)

    async def _make(self, spec: SpawnSpec, resumed: bool) -> Any:
        """Builds the child. A resume waits, since a lost worker's claim may last until its lease runs out."""
        build, resume, patience = self._builders
        deadline = self._parent.loop.time() + patience
        while True:
            try:
                made = resume(spec) if resumed and resume else build(spec)
                return await made if inspect.isawaitable(made) else made
            except InUse:
                if not resumed or self.used or self._parent.loop.time() >= deadline:
                    raise
            await asyncio.sleep(_CLAIM_RETRY)

    def _build_over(self, task: "asyncio.Task[None]") -> None:
        self.used = True
        error = None if task.cancelled() else task.exception()
        if error or task.cancelled():
            self._connection.tell.on_not_built(describe(error) if error else None)
            if self.run:  # it was started before the build failed
                self.run.stop()
        if self.run:
            self.run.drained.add_done_callback(self._close)
        else:
            self._close()

    def _ended(self, future: Future[RunResult]) -> None:
        result = msgspec.structs.replace(future.get(), output=None)  # the parent decodes a typed answer
        self._connection.tell.on_ended(result, self._steered, self.reviewed)

    def _close(self, _: object = None) -> None:
        self._connection.tell.on_drained()
        self.cancel_scope.stop()
        self._connection.close()
        self._forget()
        self._parent.abort()
