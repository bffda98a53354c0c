"""The parent's end of one worker: starting it, the notes in both directions, and its loss."""

import asyncio
import pickle
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from loguru import logger

from retinue.integrations.ray import cluster, wire
from retinue.system.future import Future, Promise
from retinue.system.threads import thread_future


class Tenant(Protocol):
    def receive(self, note: wire.Note) -> None: ...
    def lose(self, cause: str) -> None: ...


class Channel:
    """`changed` is called when the worker becomes ready, and when it is gone."""

    def __init__(
        self, charter: bytes, needs: Mapping[str, float], seat: int, changed: Callable[["Channel"], None]
    ) -> None:
        loop = asyncio.get_running_loop()
        self.seat, self.began = seat, loop.time()
        self.ready = False
        self.gone: str | None = None  # the cause
        self.hopeless = False  # another worker would fail in the same way
        self.children: dict[int, Tenant] = {}
        self.awaited_by = 0
        self._changed = changed
        self._outbox = wire.Outbox()
        self._actor = thread_future(lambda: cluster.start_worker(needs, seat))
        self._killed: Promise[None] = Promise(loop)
        self._tasks = [loop.create_task(self._read(charter))]
        self._tasks[0].add_done_callback(self._broke)

    @property
    def load(self) -> int:
        return len(self.children) + self.awaited_by

    def send(self, note: wire.Note) -> None:
        if self.gone is None:
            self._outbox.put(wire.pack(note))

    def close(self, cause: str) -> Future[None]:
        """A worker that cannot be reached may still be alive, so it is killed whatever the cause."""
        if self.gone is None:
            self.gone, self.ready = cause, False
            for task in self._tasks:
                task.cancel()
            for child in list(self.children.values()):
                child.lose(cause)
            self._changed(self)
            thread_future(self.kill)
        return self._killed

    def kill(self) -> None:
        """Blocks."""
        try:
            cluster.kill(self._actor.get())
        finally:
            self._killed.resolve(None)

    async def _read(self, charter: bytes) -> None:
        actor = await self._actor
        await cluster.call(actor.open, charter)
        self._tasks.append(asyncio.create_task(self._write(actor)))
        self._tasks[-1].add_done_callback(self._broke)
        self.ready = True
        self._changed(self)
        while True:  # a call is always open, so even an idle worker's death is noticed
            for note in map(pickle.loads, await cluster.call(actor.collect)):
                if child := self.children.get(note.child):
                    child.receive(note)

    async def _write(self, actor: Any) -> None:
        while True:
            await cluster.call(actor.deliver, await self._outbox.take())

    def _broke(self, task: "asyncio.Task[None]") -> None:
        if task.cancelled():
            self.close("the event loop is stopping")
        elif error := task.exception():
            logger.opt(exception=error).warning("A Ray worker was lost")
            self.hopeless = cluster.raised_by_worker(error)
            self.close(cluster.cause_of(error))
