"""Blocking work, kept off the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from retinue.system.future import Future, Promise
from retinue.system.world import Lane, world_of

T = TypeVar("T")


def thread_future(function: Callable[[], T], lane: Lane = "application") -> Future[T]:
    loop = asyncio.get_running_loop()
    promise: Promise[T] = Promise(loop)
    world_of(loop).start_thread(lambda: promise.fulfil(function), lane)
    return promise
