"""Code gets its results one at a time, in the order of their records, so it takes the same path each time.

After a restart they are all ready at once, and that would otherwise change the winner of a race.
"""

import asyncio
import heapq
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from retinue.protocol import Log
from retinue.runs.activity import Strand
from retinue.runs.context import no_deadline
from retinue.runs.core import RunCore
from retinue.system.future import start_task

# Turns of the loop in which code gets from a result to its next step. A nested task takes a few.
_TURNS_TO_REACT = 24
_CANCEL_MARGIN = 1.0  # seconds
_CANCELLED_BEFORE = "The code had cancelled a call of {}, and has {:,.0f} s to cancel it again."


class Pacing:
    """A result's `place` is one more than the previous one's. Edited code may never ask for some of them.

    Code that runs in another process has `at_rest` set while it can do no more without a result.
    """

    def __init__(self, run: RunCore) -> None:
        self._run, self._arrivals = run, itertools.count()
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []  # a heap, by place
        self._releasing: asyncio.Task[None] | None = None
        self._next: tuple[int, object] | None = None  # the place, and the task that had the one before it
        self.at_rest: asyncio.Event | None = None
        self._has_asked = self._is_closed = False

    def note_asking(self) -> None:
        """Notes that the code is still reacting, and may yet ask for an earlier result."""
        self._has_asked = True

    async def turn_of(self, place: int) -> None:
        """Waits until the code has had, and has acted on, the earlier results that it asks for."""
        if self._is_closed:  # the code has ended, and left this step running
            raise asyncio.CancelledError
        task = asyncio.current_task()
        if self._next != (place, task) or (self._waiting and self._waiting[0][0] < place):
            waiter = self._run.loop.create_future()
            heapq.heappush(self._waiting, (place, next(self._arrivals), waiter))
            self._releasing = self._releasing or start_task(self._release_in_order())
            await waiter
        self._next = place + 1, task

    async def wait_for_cancel(self, tool: str, seconds: float) -> None:
        """Idles in a step that the code had cancelled after running that long, so that it can do so again.

        It returns only if the code lets the step live longer this time, as it may after an edit.
        """
        seconds += _CANCEL_MARGIN
        self._run.publish(Log("info", _CANCELLED_BEFORE.format(tool, seconds)), again=True)
        with self._awake(), no_deadline():
            await asyncio.sleep(seconds)

    def close(self) -> None:
        self._is_closed = True
        for *_, waiter in self._waiting:
            waiter.cancel()
        if self._releasing:
            self._releasing.cancel()

    async def _release_in_order(self) -> None:
        with self._awake():
            await self._let_the_code_react()
            while self._waiting:
                if not (waiter := heapq.heappop(self._waiting)[-1]).cancelled():
                    waiter.set_result(None)
                    await self._let_the_code_react()
        self._releasing = None

    async def _let_the_code_react(self) -> None:
        quiet_turns = 0
        while quiet_turns < _TURNS_TO_REACT:
            self._has_asked = False
            await asyncio.sleep(0)
            if self.at_rest and not self.at_rest.is_set():
                await self.at_rest.wait()
                self.note_asking()
            quiet_turns = 0 if self._has_asked else quiet_turns + 1

    @contextmanager
    def _awake(self) -> Iterator[None]:
        """Keeps the conversation from sleeping, though another step may be waiting for a person."""
        strand = Strand(activity) if (activity := self._run.shared.activity) else None
        try:
            yield
        finally:
            if strand:
                strand.end()


class Window:
    """Counts the steps of a map that are under way. Each leaves in its turn, and so makes room in turn."""

    def __init__(self, pacing: Pacing, size: int) -> None:
        self._pacing, self._size, self._under_way = pacing, size, 0
        self._ended: asyncio.PriorityQueue[int] = asyncio.PriorityQueue()

    async def add(self) -> None:
        """Counts a step that has begun, and waits until there is room for another."""
        self._under_way += 1
        await self._shrink_to(self._size - 1)

    def end(self, place: int) -> None:
        self._ended.put_nowait(place)

    async def empty(self) -> None:
        await self._shrink_to(0)

    async def _shrink_to(self, most: int) -> None:
        while self._under_way > most:
            await self._pacing.turn_of(await self._ended.get())
            self._under_way -= 1
