"""Blocking work, kept off the event loop."""

import asyncio
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from retinue.system.future import Future, Promise
from retinue.system.world import Lane, world_of

T = TypeVar("T")
P = ParamSpec("P")


def thread_future(function: Callable[[], T], lane: Lane = "application") -> Future[T]:
    loop = asyncio.get_running_loop()
    promise: Promise[T] = Promise(loop)
    world_of(loop).start_thread(lambda: promise.fulfil(function), lane)
    return promise


def on_store_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    """Calls a function that blocks on a store, on one of the few threads that are kept for that."""
    return thread_future(lambda: function(*args, **kwargs), "store")
