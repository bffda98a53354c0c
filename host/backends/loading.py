"""Slow first uses, such as importing an SDK, kept off the event loop, and what each loop then keeps."""

import asyncio
import threading
from collections.abc import Callable
from typing import TypeVar

from retinue.stores.forks import around_fork
from retinue.system.shortage import patiently
from retinue.system.threads import thread_future

_T = TypeVar("_T")

# Two threads that enter one cycle of imports at different points can see half-made modules.
# So would a forked child, which would also inherit the lock while it is held.
_one_at_a_time = threading.RLock()
around_fork(_one_at_a_time, lambda lock: lock)


async def load_aside(load: Callable[[], _T]) -> _T:
    def alone() -> _T:
        with _one_at_a_time:
            return patiently(load)

    return await thread_future(alone)


def of_this_loop(by_loop: dict[asyncio.AbstractEventLoop, _T], make: Callable[[], _T]) -> _T:
    """Gives the running loop's entry. When it makes one, it drops those of the loops that have closed."""
    if (loop := asyncio.get_running_loop()) not in by_loop:
        for closed in [each for each in list(by_loop) if each.is_closed()]:
            by_loop.pop(closed, None)
        by_loop[loop] = make()
    return by_loop[loop]
