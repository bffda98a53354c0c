"""The host side of a batch of calls that the composer has: its waiter, and its park hooks."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from loguru import logger

from retinue.delegation.child import Delegation
from retinue.protocol import messages as m
from retinue.protocol.names import TASK_WAIT
from retinue.runs.core import RunCore
from retinue.system.future import as_future, release

Hook = Callable[..., Any]
ParkHooks = tuple[Hook | None, Hook | None]


class PendingBatch:
    def __init__(
        self, run: RunCore | None, calls: Sequence[Delegation | m.Control], hooks: ParkHooks
    ) -> None:
        self.calls = calls
        self.context = contextvars.copy_context()
        self._run, (self._on_park, self._on_unpark) = run, hooks
        self._done: m.BatchDone | None = None
        self._waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._parked: dict[int, dict[str, str]] = {}  # by the index of each call, what its hooks are told
        self._hooks: set[asyncio.Future[Any]] = set()

    async def wait(self) -> m.BatchDone:
        await self._waiter
        if self._hooks:  # an async hook may be taking back a budget that the run lent out
            await asyncio.wait(self._hooks)
        assert self._done is not None
        return self._done

    def receive(self, message: m.Parked | m.Unparked | m.BatchDone) -> None:
        """Takes the composer's news. The hooks pair up even if a fault there drops or repeats some."""
        if self._done:
            return
        if isinstance(message, m.BatchDone):
            self._done = message
            self.unpark_all()
            release(self._waiter)
        elif isinstance(message, m.Unparked):
            if parked := self._parked.pop(message.index, None):
                self._call(self._on_unpark, **parked, outcome=message.outcome)
        elif message.index not in self._parked:
            call = self.calls[message.index]
            tool = call.tool if isinstance(call, Delegation) else TASK_WAIT
            self._parked[message.index] = {
                "agent_id": message.agent_id,
                "call_id": call.call_id,
                "tool": tool,
            }
            self._call(self._on_park, **self._parked[message.index])

    def unpark_all(self) -> None:
        for index in list(self._parked):
            self._call(self._on_unpark, **self._parked.pop(index), outcome="error")

    def _call(self, hook: Hook | None, **arguments: str) -> None:
        try:
            if hook and inspect.isawaitable(made := self.context.run(hook, **arguments)):
                self._hooks.add(task := self.context.run(as_future, made))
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
