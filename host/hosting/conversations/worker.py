"""Taking up whatever is due in the store, a limited number at a time."""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context

from loguru import logger

from retinue.stores.base import Claim, Store
from retinue.system.future import Promise, start_task
from retinue.system.threads import on_store_thread
from retinue.system.world import current_world

POLL_EVERY = 1.0  # in case a signal is lost, or a holder has died
_AT_ONCE = 8  # so that workers that start together each get a share
_SOONEST = 0.02
_LEAVE_ALONE_FOR = 30.0


class Worker:
    """Claims due conversations. `room()` is how many more it may take, and `take_up` runs one."""

    def __init__(
        self,
        store: Store,
        room: Callable[[], int],
        take_up: Callable[[Claim], object],
        on_lost: Callable[[str], None],
    ) -> None:
        self._store, self._room, self._take_up, self._on_lost = store, room, take_up, on_lost
        self._news: Promise[None] = Promise(None)
        self._task: asyncio.Task[None] | None = None
        self._aside: deque[tuple[float, Claim]] = deque()  # each with the time at which it is given up
        self.is_working = False

    def start(self, first: Callable[[], Awaitable[object]]) -> None:
        self.is_working = True
        self._task = start_task(self._work(first), context=Context())

    def nudge(self) -> None:
        self._news.resolve(None)

    def set_aside(self, claim: Claim) -> bool:
        """Keeps the claim of one that could not be opened for a while, or it would be due again at once."""
        if self.is_working:
            self._aside.append((asyncio.get_running_loop().time() + _LEAVE_ALONE_FOR, claim))
            self.nudge()
        return self.is_working

    async def _give_up_aside(self, until: float) -> None:
        while self._aside and self._aside[0][0] <= until:
            await on_store_thread(self._aside.popleft()[1].release)

    async def stop(self) -> None:
        """Waits for the worker to end. To cancel it would leave the claims on their way with no holder."""
        self.is_working = False
        self.nudge()
        if self._task:
            await asyncio.wait([self._task])

    async def _work(self, first: Callable[[], Awaitable[object]]) -> None:
        with contextlib.suppress(Exception):  # if the store is at fault, the loop below says so
            await first()
        has_failed = False
        while self.is_working:
            self._news, pause = Promise(None), POLL_EVERY
            try:
                pause, has_failed = await self._take_some(), False
            except Exception as error:
                if not has_failed:
                    logger.warning("The worker cannot use its store for now: {}", error)
                has_failed = True
            if self._aside:
                pause = min(pause, self._aside[0][0] - asyncio.get_running_loop().time())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._news
        await self._give_up_aside(math.inf)

    async def _take_some(self) -> float:
        """Claims and starts what is due, and gives how long the worker may then rest."""
        world = current_world()
        poll = world.poll_after(POLL_EVERY)
        await self._give_up_aside(asyncio.get_running_loop().time() + _SOONEST)
        if (most := min(self._room(), _AT_ONCE)) <= 0:
            return poll
        claims = await on_store_thread(self._store.claim_due, most, self._on_lost)
        for claim in claims:
            if self.is_working:
                self._take_up(claim)
            else:
                await on_store_thread(claim.release)
        if len(claims) == most:
            return 0
        await asyncio.sleep(_SOONEST)  # a busy store's signals gather, and one look serves them all
        if self._news.done():
            return 0
        due = await on_store_thread(self._store.next_due)
        # The jitter keeps an old host from being first at each try of a conversation that it cannot run.
        return poll if due is None else min(max(due - world.now(), 0) + world.random() * _SOONEST, poll)
