"""Blocking work that a cancel stops and then waits for."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from threading import Event
from typing import TypeVar

from retinue.system.threads import thread_future

T = TypeVar("T")


class Stopped(Exception):
    """Unwinds work whose caller was cancelled."""


def check(stop: Event) -> None:
    if stop.is_set():
        raise Stopped


async def stoppable(work: Callable[[Event], T]) -> T:
    """Runs `work` on a thread. A cancel sets its event, and is raised only once the work has ended."""
    stop = Event()
    future = thread_future(lambda: work(stop))
    try:
        return await future
    except asyncio.CancelledError:
        stop.set()
        while not future.done():
            with suppress(asyncio.CancelledError, Exception):
                await future
        raise
