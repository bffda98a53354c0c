"""Everything on the host side that differs from one run of a program to the next.

The simulator's event loop has a `world` of its own, which makes all of it repeatable.
"""

import asyncio
import contextvars
import functools
import math
import os
import random
import threading
import time
import weakref
from collections.abc import Callable
from typing import Literal

from retinue.system.future import running_loop
from retinue.system.workers import Workers

# Apart, so that one kind of work never queues behind another. The application's may be stuck for good.
Lane = Literal["application", "subscribers", "store"]
# The store has few, since threads that contend for the interpreter cost more than they overlap.
_THREADS: dict[Lane, float] = {"application": math.inf, "subscribers": 4, "store": 3}
_STUCK_AFTER = 0.1


class World:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.pid = os.getpid()
        self._random = random.Random()
        self._lanes = {lane: Workers(limit) for lane, limit in _THREADS.items()}
        self._watched = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, set[Lane]]()

    def now(self) -> float:
        """Gives the seconds since the epoch."""
        return time.time()

    def uptime(self) -> float:
        """Reads a steady clock. Unlike `time.monotonic` on Linux, it counts while the machine is asleep."""
        return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))

    def repeat(self, step: Callable[[], float], pause: float, name: str) -> Callable[[], None]:
        """Calls `step` on a new thread after `pause`, and again after each pause that it gives.

        Gives the call that ends this.
        """
        stop = threading.Event()

        def work(pause: float) -> None:
            while not stop.wait(pause):
                pause = step()

        threading.Thread(target=work, args=(pause,), name=name, daemon=True).start()
        return stop.set

    def poll_after(self, seconds: float) -> float:
        """Gives how long to wait before looking for what a lost signal would have told."""
        return seconds

    def random(self) -> float:
        return self._random.random()

    def new_id(self, kind: str) -> str:
        return f"{kind}-{self._random.getrandbits(48):012x}"

    def start_thread(self, work: Callable[[], object], lane: Lane = "application") -> None:
        """Runs work on a thread of that lane. It never fails: work that can get no thread waits for one."""
        started = self._lanes[lane].submit(functools.partial(contextvars.copy_context().run, work))
        if not started and (loop := running_loop()) and lane not in self._watched.setdefault(loop, set()):
            self._watched[loop].add(lane)
            self._watch(loop, lane, -1)

    def _watch(self, loop: asyncio.AbstractEventLoop, lane: Lane, taken: int) -> None:
        """Gives a lane another thread if all that it has are stuck."""
        workers = self._lanes[lane]
        if not workers.waiting:
            self._watched[loop].discard(lane)
            return
        if workers.taken == taken:
            workers.grow()
        loop.call_later(_STUCK_AFTER, self._watch, loop, lane, workers.taken, context=contextvars.Context())


_REAL = World()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_REAL.reset)


def this_process() -> int:
    """Gives the process id, by which an object can tell that it has been inherited by a `fork()`."""
    return _REAL.pid


def world_of(loop: asyncio.AbstractEventLoop | None) -> World:
    return getattr(loop, "world", _REAL)


def current_world() -> World:
    return world_of(running_loop())
