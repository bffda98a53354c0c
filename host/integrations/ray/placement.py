"""The parent's end of each worker, and choosing one for a child."""

import asyncio
import contextlib
import contextvars
import itertools
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from loguru import logger
from ray.exceptions import RayTaskError

from retinue.integrations.ray import cluster, wire
from retinue.protocol.text import describe, one_line
from retinue.system.future import Future, Promise, start_task
from retinue.system.threads import thread_future

PATIENCE = 5.0  # how long children wait for a new worker while a busier one is ready
START_ATTEMPTS = 3


class NoWorker(Exception):
    pass


def room_for(needs: Mapping[str, float], nodes: Sequence[Mapping[str, float]]) -> int:
    """Says how many such workers the nodes hold. It is at least one, so that Ray sees the demand."""
    needs = needs or {"CPU": 1}
    fits = (min(node.get(name, 0) / amount for name, amount in needs.items()) for node in nodes)
    return max(1, sum(map(math.floor, fits)))


class RemoteWorker:
    """Starts a worker and carries its messages. `changed` is called when it is ready, and when it is gone."""

    def __init__(
        self, builders: bytes, needs: Mapping[str, float], seat: int, changed: Callable[[], None]
    ) -> None:
        loop = asyncio.get_running_loop()
        self.seat, self.began = seat, loop.time()
        self.ready = False
        self.gone: str | None = None  # the cause
        self.hopeless = False  # another worker would fail in the same way
        self.load = 0  # its children, and those that wait for it to be ready
        self._changed = changed
        self._parents: dict[int, wire.Parent] = {}
        self._keys = itertools.count()
        self._outbox = wire.Outbox()
        self._actor = thread_future(lambda: cluster.start_worker(needs, seat))
        self._killed: Promise[None] = Promise(loop)
        self._task = start_task(self._talk(builders), loop)
        self._task.add_done_callback(self._broke)

    def admit(self, parent: wire.Parent) -> wire.Child:
        """Gives the way to a new child, whose messages go to `parent` until it has drained."""
        self._parents[key := next(self._keys)] = parent
        self.load += 1
        child: wire.Child = wire.stub(partial(self._outbox.put, key))
        return child

    def close(self, cause: str) -> Future[None]:
        """Gives the worker up. It is killed whatever the cause, since one out of reach may be alive."""
        if self.gone is None:
            self.gone, self.ready = cause, False
            self._task.cancel()
            lost, self._parents = self._parents, {}
            for parent in lost.values():
                parent.on_lost(cause)
            self._changed()
            thread_future(self.kill)
        return self._killed

    def kill(self) -> None:
        """Kills the actor, and blocks."""
        try:
            cluster.kill(self._actor.get())
        finally:
            self._killed.resolve(None)

    async def _talk(self, builders: bytes) -> None:
        actor = await self._actor
        await cluster.call(actor.open, builders)
        self.ready = True
        self._changed()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._read(actor))
            while True:
                await cluster.call(actor.deliver, await self._outbox.take())

    async def _read(self, actor: Any) -> None:
        while True:  # a call is always open, so even an idle worker's death is noticed
            for key, method, arguments in map(pickle.loads, await cluster.call(actor.collect)):
                if parent := self._parents.get(key):
                    if method == "on_drained":
                        del self._parents[key]
                        self.load -= 1
                    getattr(parent, method)(*arguments)

    def _broke(self, task: "asyncio.Task[None]") -> None:
        if task.cancelled():
            self.close("the event loop is stopping")
        elif error := task.exception():
            logger.opt(exception=error).warning("A Ray worker was lost")
            error = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            if isinstance(error, RayTaskError):  # the worker's own code raised it
                self.hopeless, error = True, error.cause
            # A model reads this, and Ray's messages run to many lines.
            self.close(one_line(describe(error).partition("\n")[0], 200))


class Group:
    """Workers that reserve the same resources. They start as children need them, up to `size` at a time."""

    def __init__(self, builders: bytes, needs: Mapping[str, float], size: int, timeout: float) -> None:
        self.workers: list[RemoteWorker] = []
        self._builders, self._needs, self._size, self._timeout = builders, needs, size, timeout
        self._ready_since = math.inf  # since when there has been a ready worker
        self._change = asyncio.Event()

    async def place(self) -> RemoteWorker:
        """Gives a ready worker. The caller has its child admitted before it next awaits."""
        clock = asyncio.get_running_loop().time
        deadline, failures = clock() + self._timeout, 0
        while not (worker := self._choose(clock(), deadline)).ready:
            if clock() >= deadline:
                wanted = ", ".join(f"{name}={amount:g}" for name, amount in self._needs.items())
                kind = f"a worker with {wanted}" if wanted else "a worker"
                raise NoWorker(f"no node of the Ray cluster could run {kind} within {self._timeout:g} s")
            worker.load += 1
            try:
                while not (worker.ready or worker.gone) and clock() < self._given_up_at(worker, deadline):
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout_at(self._given_up_at(worker, deadline)):
                            await self._change.wait()
            finally:
                worker.load -= 1
            if worker.ready:
                break
            if worker.gone:
                failures += 1
                if worker.hopeless or failures == START_ATTEMPTS:
                    raise NoWorker(f"a Ray worker failed to start ({worker.gone})")
        return worker

    def _choose(self, now: float, deadline: float) -> RemoteWorker:
        if len(self.workers) < self._size and all(worker.load for worker in self.workers):
            seat = min(set(range(len(self.workers) + 1)) - {worker.seat for worker in self.workers})
            # In a context of its own, or the worker's tasks would keep this child's run alive.
            new = contextvars.Context().run(RemoteWorker, self._builders, self._needs, seat, self._changed)
            self.workers.append(new)
        usable = [each for each in self.workers if each.ready or now < self._given_up_at(each, deadline)]
        return min(usable or self.workers, key=lambda worker: (worker.load, not worker.ready))

    def _given_up_at(self, worker: RemoteWorker, deadline: float) -> float:
        return min(deadline, max(worker.began, self._ready_since) + PATIENCE)

    def _changed(self) -> None:
        self.workers = [each for each in self.workers if not each.gone]
        is_ready, now = any(each.ready for each in self.workers), asyncio.get_running_loop().time()
        self._ready_since = min(self._ready_since, now) if is_ready else math.inf
        self._change.set()
        self._change = asyncio.Event()
