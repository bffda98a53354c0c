"""Several hosts on one store, and the tools that their agents wait on."""

import asyncio
import contextlib
from datetime import timedelta

from retinue import Host, Later, Tools, current_run
from retinue.testing import Scripted

from support.harness import unwrapped
from support.restarts import WORKER, Disk, later


class Shop:
    """Its tools note what they did. `pay` asks, and `build` returns `Later`."""

    def __init__(self, timeout=None, default=None):
        self.paid, self.keys = [], []

        async def pay(amount: int = 1) -> str:
            """Pays."""
            self.paid.append(amount)
            return f"paid {amount}"

        async def build() -> Later:
            """Builds."""
            self.keys.append(current_run().call_key)
            return Later(timeout=timeout and timedelta(seconds=timeout), default=default)

        self.options = {"tools": Tools(pay, build), "allow": ["build"], "on_permission": later}


class Slow(Scripted):
    """Takes 10 s over each reply. `answered` has the user's newest message of each that it gave."""

    def __init__(self):
        super().__init__(self._turn)
        self.answered = []

    async def _turn(self, request):
        await asyncio.sleep(10)
        self.answered.append(request.messages[-1].content)
        return "Done."


async def take_steps(count):
    for _ in range(count):
        await asyncio.sleep(0)


class Replicas(contextlib.AsyncExitStack):
    def __init__(self, system, model, store=None, **options):
        super().__init__()
        self.store, self._model = store or Disk(), model
        self._options = {"system": system, "workspace": False, "agents": [WORKER]} | options

    def make(self, model=None, **changes):
        return Host(model or self._model, store=self.store, **self._options | changes)

    async def host(self, model=None, **changes):
        return await self.enter_async_context(self.make(model, **changes))

    def is_held(self, id="c"):
        return self.store.find(id).held


async def visit(host, act, id="c", **options):
    """One HTTP request."""
    async with host.conversation(id=id, keep_running=True, **options) as chat:
        done = act(chat)
        return await done if hasattr(done, "__await__") else done


async def stored_events(host, id="c"):
    async with host.conversation(id=id) as chat:
        reading = asyncio.ensure_future(_all(chat.events()))
        await asyncio.sleep(0.01)
    return await reading


async def _all(events):
    return [event async for event in events]


def kinds(events):
    return [unwrapped(event).type for event in events]
