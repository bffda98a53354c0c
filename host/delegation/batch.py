"""The host side of a batch of calls that the composer has: its waiter, and its park hooks."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from loguru import logger

from retinue.delegation.arguments import Control
from retinue.delegation.child import Delegation
from retinue.protocol import messages as m
from retinue.runs.core import RunCore
from retinue.system.future import release

Hook = Callable[..., Any]
ParkHooks = tuple[Hook | None, Hook | None]


class PendingBatch:
    def __init__(
        self,
        run: RunCore | None,
        calls: Sequence[Delegation | Control],
        on_park: Hook | None,
        on_unpark: Hook | None,
    ) -> None:
        self.calls = calls
        self.context = contextvars.copy_context()
        self.done: m.BatchDone | None = None
        self._run, self._on_park, self._on_unpark = run, on_park, on_unpark
        self._waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._parked: dict[int, m.Parked] = {}
        self._hooks: set[asyncio.Future[Any]] = set()

    async def wait(self) -> m.BatchDone:
        await self._waiter
        if self._hooks:  # an async hook may be taking back a budget that the run lent out
            await asyncio.wait(self._hooks)
        assert self.done is not None
        return self.done

    def receive(self, message: m.Parked | m.Unparked) -> None:
        match message:
            case m.Parked():
                self.park(message)
            case m.Unparked():
                self.unpark(message.index, message.outcome)

    def finish(self, done: m.BatchDone) -> None:
        if self.done is None:
            self.done = done
            self.unpark_all()
            release(self._waiter)

    def park(self, parked: m.Parked) -> None:
        if self.done is None:
            self._parked[parked.index] = parked
            self._call(self._on_park, parked)

    def unpark(self, index: int, outcome: str) -> None:
        if parked := self._parked.pop(index, None):
            self._call(self._on_unpark, parked, outcome=outcome)

    def unpark_all(self) -> None:
        for index in list(self._parked):
            self.unpark(index, "error")

    def _call(self, hook: Hook | None, parked: m.Parked, **more: str) -> None:
        if hook is None:
            return
        try:
            made = self.context.run(
                hook, agent_id=parked.agent_id, call_id=parked.call_id, tool=parked.tool, **more
            )
            if inspect.isawaitable(made):
                task = self.context.run(asyncio.ensure_future, made)
                self._hooks.add(task)
                task.add_done_callback(self._hook_ended)
                if self._run:
                    self._run.hold()
        except (Exception, asyncio.CancelledError):
            logger.exception("A park hook raised")

    def _hook_ended(self, task: "asyncio.Future[Any]") -> None:
        self._hooks.discard(task)
        if not task.cancelled() and task.exception():
            logger.opt(exception=task.exception()).error("A park hook raised")
        if self._run:
            self._run.release()
