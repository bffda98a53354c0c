"""Everything on the host side that differs from one run of a program to the next.

The simulator's event loop has a `world` of its own, which makes all of it repeatable.
"""

import asyncio
import contextvars
import os
import random
import threading
import time
from collections.abc import Callable


class World:
    def __init__(self) -> None:
        self._random = random.Random()

    def now(self) -> float:
        """Seconds since the epoch."""
        return time.time()

    def random(self) -> float:
        return self._random.random()

    def new_run_id(self) -> str:
        return f"run-{self._random.getrandbits(48):012x}"

    def start_thread(self, work: Callable[[], None]) -> None:
        """Not a pool, which stuck work would exhaust; a daemon, so that stuck work cannot block exit."""
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(work,), name="retinue-worker", daemon=True).start()


_REAL = World()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_REAL._random.seed)


def world_of(loop: asyncio.AbstractEventLoop | None) -> World:
    return getattr(loop, "world", _REAL)


def current_world() -> World:
    return world_of(asyncio._get_running_loop())
