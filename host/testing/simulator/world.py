"""What all the processes of one simulation share: its seed, its clock, its ids and its trace."""

import asyncio
import itertools
import math
import random
from collections.abc import Callable
from typing import Any

from retinue.system.world import Lane, World
from retinue.testing.simulator.trace import Trace

_EPOCH = 1_700_000_000.0
_FOR_EVER = 10 * 365 * 86400.0


class VirtualWorld(World):
    """A process that takes more than `max_steps` in it counts as deadlocked."""

    loses_signals = False

    def __init__(self, seed: int, trace: Trace | None = None, max_steps: int = 5_000_000) -> None:
        if not isinstance(seed, int):
            raise TypeError(f"seed must be a whole number, not {seed!r}")
        self.seed, self.trace, self.max_steps = seed, Trace() if trace is None else trace, max_steps
        self.time = self.last_write = 0.0
        self.choose = random.Random(f"world {seed}")
        self.new_number = itertools.count(1).__next__  # for the actors, so that none has two meanings
        self._ids = itertools.count(1)

    def now(self) -> float:
        return _EPOCH + self.time

    def uptime(self) -> float:
        return self.time

    def random(self) -> float:
        return self.choose.random()

    def new_id(self, kind: str) -> str:
        return f"{kind}-{next(self._ids):012x}"

    def start_thread(self, work: Callable[[], object], lane: Lane = "application") -> None:
        loop: Any = asyncio.get_running_loop()
        loop.start_thread(work, lane)

    def repeat(self, step: Callable[[], float], pause: float, name: str) -> Callable[[], None]:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()

        def work() -> None:
            if not stop.is_set():
                loop.call_later(step(), self.start_thread, work, "store")

        loop.call_later(pause, self.start_thread, work, "store")
        return stop.set

    def poll_after(self, seconds: float) -> float:
        """Polls only if signals can be lost, since a poll would keep a deadlock from being seen as one.

        Elsewhere polls slow down while nothing is written, so that a wait of days takes few steps.
        """
        quiet = self.time - self.last_write
        return max(seconds, quiet / 4) if self.loses_signals and quiet < _FOR_EVER else math.inf
