"""Blocking work, kept off the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from retinue.system.future import Future, promised
from retinue.system.world import Lane, world_of

T = TypeVar("T")


def thread_future(function: Callable[[], T], lane: Lane = "application") -> Future[T]:
    loop = asyncio.get_running_loop()
    future, fulfil = promised(loop, function)
    world_of(loop).start_thread(fulfil, lane)
    return future
