"""Blocking work, kept off the event loop."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from typing import TypeVar

from retinue.runtime.future import Future

T = TypeVar("T")


def start_thread(loop: asyncio.AbstractEventLoop, work: Callable[[], None]) -> None:
    """Not a pool, which stuck work would exhaust; a daemon, so that stuck work cannot block exit."""
    if getattr(loop, "single_threaded", False):  # the simulator's loop
        loop.call_soon(work)
    else:
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(work,), name="retinue-worker", daemon=True).start()


def thread_future(function: Callable[[], T]) -> Future[T]:
    loop = asyncio.get_running_loop()
    future: Future[T] = Future(loop)

    def work() -> None:
        try:
            future.resolve(function())
        except BaseException as error:
            future.fail(error)

    start_thread(loop, work)
    return future
