"""All that a worker has of a child's parent: it can send a note, make a call, or hold something there."""

import asyncio
import contextlib
import itertools
from typing import Any

from retinue.integrations.ray import wire
from retinue.runs.budget import Ledger
from retinue.system.future import Promise


class LineClosed(Exception):
    pass


class Line:
    """`unreported` collects the child's spend and new agents, which go ahead of the next note."""

    def __init__(self, key: int, outbox: wire.Outbox) -> None:
        self.key, self._outbox = key, outbox
        self.unreported = Ledger(None)
        self.closed = False
        self._tickets = itertools.count()
        self._calls: dict[int, Promise[Any]] = {}

    def send(self, note: wire.Note, linger: float = 0) -> None:
        if self.closed:
            return
        if (ledger := self.unreported).spent or ledger.agents:
            self._outbox.put(wire.pack(wire.Charged(self.key, ledger.spent, ledger.agents)))
            ledger.spent, ledger.agents = None, 0
        self._outbox.put(wire.pack(note), linger=linger)

    async def call(self, wish: wire.Wish) -> Any:
        """Cancelling it cancels the parent's work on it."""
        return await self._call(next(self._tickets), wish)

    async def hold(self, wish: wire.Turn | wire.Reserve) -> int:
        """Gives a ticket for `release`. On a closed line, the caller goes on to find itself stopped."""
        ticket = next(self._tickets)
        with contextlib.suppress(LineClosed):
            await self._call(ticket, wish)
        return ticket

    def release(self, ticket: int) -> None:
        self.send(wire.Release(self.key, ticket))

    def answer(self, note: wire.Return) -> None:
        if promise := self._calls.get(note.ticket):
            if note.fault is None:
                promise.resolve(note.value)
            else:
                promise.fail(RuntimeError(note.fault))

    def close(self) -> None:
        self.closed = True
        for promise in self._calls.values():
            promise.fail(LineClosed())

    async def _call(self, ticket: int, wish: wire.Wish) -> Any:
        if self.closed:
            raise LineClosed
        self.send(wire.Call(self.key, ticket, wish))
        promise = self._calls[ticket] = Promise[Any](None)
        try:
            return await promise
        except asyncio.CancelledError:
            self.release(ticket)
            raise
        finally:
            del self._calls[ticket]
