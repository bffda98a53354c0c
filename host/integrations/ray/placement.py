"""Choosing a worker for a child, among those that reserve the same resources."""

import asyncio
import contextvars
import math
from collections.abc import Mapping, Sequence

from retinue.integrations.ray import wording
from retinue.integrations.ray.channel import Channel
from retinue.system.future import release

PATIENCE = 5.0  # how long children wait for a new worker while a busier one is ready
START_ATTEMPTS = 3


class NoWorker(Exception):
    pass


def room_for(needs: Mapping[str, float], nodes: Sequence[Mapping[str, float]]) -> int:
    """How many such workers the nodes hold. At least one, so that Ray sees the demand."""
    needs = needs or {"CPU": 1}
    fits = (min(node.get(name, 0) / amount for name, amount in needs.items()) for node in nodes)
    return max(1, sum(map(math.floor, fits)))


class Group:
    """Starts workers as children need them, up to `size`. A lost one is replaced in the same way."""

    def __init__(self, charter: bytes, needs: Mapping[str, float], size: int, timeout: float) -> None:
        self.channels: list[Channel] = []
        self._charter, self._needs, self._size, self._timeout = charter, needs, size, timeout
        self._ready_since: float | None = None  # since when there has been a ready worker
        self._waiters: dict[asyncio.Future[None], None] = {}

    async def place(self) -> Channel:
        """A ready worker. The caller adds its child before it next awaits."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._timeout
        failures = 0
        while not (channel := self._choose(loop.time(), deadline)).ready:
            if loop.time() >= deadline:
                raise NoWorker(wording.no_worker(self._needs, self._timeout))
            await self._wait_for(channel, deadline)
            if channel.ready:
                break
            if channel.gone:
                failures += 1
                if channel.hopeless or failures == START_ATTEMPTS:
                    raise NoWorker(wording.worker_failed(channel.gone))
        return channel

    def _choose(self, now: float, deadline: float) -> Channel:
        if len(self.channels) < self._size and all(channel.load for channel in self.channels):
            self._start_worker()
        usable = [each for each in self.channels if each.ready or now < self._given_up_at(each, deadline)]
        return min(usable or self.channels, key=lambda channel: (channel.load, not channel.ready))

    def _start_worker(self) -> None:
        seat = min(set(range(len(self.channels) + 1)) - {channel.seat for channel in self.channels})
        # In a context of its own, or the worker's tasks would keep this child's run alive.
        self.channels.append(
            contextvars.Context().run(Channel, self._charter, self._needs, seat, self._changed)
        )

    def _given_up_at(self, channel: Channel, deadline: float) -> float:
        if self._ready_since is None:
            return deadline
        return min(deadline, max(channel.began, self._ready_since) + PATIENCE)

    async def _wait_for(self, channel: Channel, deadline: float) -> None:
        loop = asyncio.get_running_loop()
        while not (channel.ready or channel.gone) and loop.time() < self._given_up_at(channel, deadline):
            waiter = loop.create_future()
            timer = loop.call_at(self._given_up_at(channel, deadline), release, waiter)
            self._waiters[waiter] = None
            channel.awaited_by += 1
            try:
                await waiter
            finally:
                channel.awaited_by -= 1
                del self._waiters[waiter]
                timer.cancel()

    def _changed(self, channel: Channel) -> None:
        if channel.gone:
            self.channels.remove(channel)
        if not any(each.ready for each in self.channels):
            self._ready_since = None
        elif self._ready_since is None:
            self._ready_since = asyncio.get_running_loop().time()
        for waiter in self._waiters:
            release(waiter)
