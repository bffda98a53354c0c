"""Slow first uses, such as importing an SDK, kept off the event loop."""

import threading
from collections.abc import Callable
from typing import TypeVar

from retinue.system.threads import thread_future

_T = TypeVar("_T")

# Two threads that enter one cycle of imports at different points can see half-made modules.
_one_at_a_time = threading.Lock()


async def load_aside(load: Callable[[], _T]) -> _T:
    def alone() -> _T:
        with _one_at_a_time:
            return load()

    return await thread_future(alone)
