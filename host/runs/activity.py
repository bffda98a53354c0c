"""Whether any agent of a host's tree is working, which decides its working time and when it may sleep."""

import asyncio
from collections.abc import Callable

from retinue.runs.countdown import Countdown


class Activity:
    """A tree's strands of work. `clock` runs while any works, and `on_rest` is called when the last stops."""

    __slots__ = ("clock", "on_rest", "working")

    def __init__(self, loop: asyncio.AbstractEventLoop, on_rest: Callable[[], object]) -> None:
        self.clock, self.on_rest, self.working = Countdown(loop), on_rest, 0
        self.clock.pause()

    def add(self) -> None:
        self.working += 1
        if self.working == 1:
            self.clock.unpause()

    def remove(self) -> None:
        self.working -= 1
        if not self.working:
            self.clock.pause()
            self.on_rest()


class Strand:
    """A strand is a run, or a call that goes on beside its run. It rests while anything in it waits."""

    __slots__ = ("_activity", "_waits")

    def __init__(self, activity: Activity) -> None:
        self._activity, self._waits = activity, 0
        activity.add()

    def pause(self) -> None:
        self._waits += 1
        if self._waits == 1:
            self._activity.remove()

    def unpause(self) -> None:
        self._waits -= 1
        if not self._waits:
            self._activity.add()

    end = pause
