"""Blocking work, kept off the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from retinue.system.future import Future, Promise
from retinue.system.world import world_of

T = TypeVar("T")


def thread_future(function: Callable[[], T]) -> Future[T]:
    loop = asyncio.get_running_loop()
    promise: Promise[T] = Promise(loop)

    def work() -> None:
        try:
            promise.resolve(function())
        except BaseException as error:
            promise.fail(error)

    world_of(loop).start_thread(work)
    return promise
